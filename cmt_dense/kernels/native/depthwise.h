// y = x + a depthwise 3×3 convolution of x, on a channels-last map. If `Active`, it is the IRFFN's
// middle: a GELU and a norm come before it, and again after it.
//
// A task takes a band of rows and a group of channels. It keeps only three rows of each
// intermediate map, so the map in memory is read once and written once.
#pragma once

#include "batch_norm.h"

constexpr Index kMostGroupVectors = 128 / kLanes;
constexpr Index kLeastBandRows = 8;  // a band also computes the rows next to it
constexpr Index kPixelsAhead = 4;    // a group skips through memory, which prefetchers follow badly

struct Depthwise {
  Index batch, height, width, channels;
  const float* kernel;  // [channels, 3, 3]
  const float* bias;
  const Scaling *before, *after;  // `after` may be null in the forward pass

  Pixels pixels() const { return {batch * height * width, channels}; }
  Index groups() const { return parts(pixels().vectors(), kMostGroupVectors); }
  Index group_vectors() const { return parts(pixels().vectors(), groups()); }
  Index row_vectors() const { return (width + 2) * group_vectors(); }
  Index bands() const {
    Index threads = thread_count(), wanted = threads == 1 ? 1 : 4 * threads;
    return most(1, least(parts(wanted, batch * groups()), height / kLeastBandRows));
  }
};

// The kernel of one vector of channels and then its bias, or their gradients.
struct Taps {
  Vec weight[9], bias;
};

// The last three rows of a band's map, with a pixel of zeros at each end.
struct Ring {
  Ring(Vec* memory, const Depthwise& layer) : rows(memory), length(layer.row_vectors()) {
    zero(rows, 3 * length);
  }
  Vec* row(Index y) const { return rows + (y + 3) % 3 * length; }

  Vec* rows;
  Index length;
};

struct Band {
  Band(const Depthwise& layer, Index bands, Index task)
      : width(layer.width), height(layer.height), channels(layer.channels) {
    const Index groups = layer.groups(), all = layer.pixels().vectors();
    part = task / groups;
    first = task % groups * all / groups;
    vectors = (task % groups + 1) * all / groups - first;
    top = part % bands * height / bands;
    bottom = (part % bands + 1) * height / bands;
    origin = part / bands * height * width * channels + first * kLanes;
    for (Index v = 0; v < vectors; ++v) {
      const Index c = (first + v) * kLanes;
      zero(taps + v, 1);
      for (Index lane = 0; lane < least(kLanes, channels - c); ++lane) {
        for (int tap = 0; tap < 9; ++tap) {
          taps[v].weight[tap][lane] = layer.kernel[(c + lane) * 9 + tap];
        }
      }
      taps[v].weight[4] += 1;
      taps[v].bias = load(layer.bias + c, channels - c);
    }
  }

  // visit(offset in the map, place in a ring's row, vector, channels left) along row `y`.
  template <class Visit>
  INLINE void walk(Index y, Visit visit) const {
    const Index count = vectors, stride = channels, left = channels - first * kLanes;
    const Index whole = least(count, left / kLanes), end = (width + 1) * count;
    Index pixel = origin + y * width * stride;
    for (Index place = count; place < end; place += count, pixel += stride) {
      for (Index v = 0; v < whole; ++v) visit(pixel + v * kLanes, place + v, v, kLanes);
      if (whole < count) visit(pixel + whole * kLanes, place + whole, whole, left % kLanes);
    }
  }

  // Sets a ring's row `y` to value(offset, place, vector, left), or to zero outside the map.
  template <class Value>
  INLINE void fill(const Ring& ring, Index y, Value value) const {
    Vec* row = ring.row(y);
    if (y < 0 || y >= height) return zero(row, ring.length);
    walk(y, [=](Index at, Index place, Index v, Index left) {
      row[place] = value(at, place, v, left);
    });
  }

  Index width, height, channels;
  Index part;            // image · bands + band
  Index first, vectors;  // of channels
  Index top, bottom, origin;
  Taps taps[kMostGroupVectors];
};

// The 3×3 neighbours of the pixels in one row of a ring.
struct Window {
  Window(const Ring& ring, Index y, Index step)
      : rows{ring.row(y - 1), ring.row(y), ring.row(y + 1)}, step(step) {}

  INLINE Vec at(Index place, int tap) const { return rows[tap / 3][place + (tap % 3 - 1) * step]; }

  // The kernel turned round gives the gradient of the convolution's input.
  template <bool Turned>
  INLINE Vec convolved(Index place, const Taps& taps) const {
    Vec sums[3] = {Turned ? Vec{} : taps.bias, Vec{}, Vec{}};  // short chains finish sooner
    UNROLLED for (int tap = 0; tap < 9; ++tap) {
      sums[tap / 3] += taps.weight[Turned ? 8 - tap : tap] * at(place, tap);
    }
    return sums[0] + sums[1] + sums[2];
  }

  const Vec* rows[3];
  Index step;
};

template <bool Active>
void read_row(const Depthwise& layer, const Band& band, const Ring& ring, Index y, const float* x) {
  const Scaling* before = Active ? layer.before + band.first : nullptr;
  const Index ahead = kPixelsAhead * layer.channels;
  band.fill(ring, y, [=](Index at, Index, Index v, Index left) {
    prefetch(x, at + ahead);
    Vec value = load(x + at, left);
    return Active ? before[v].forward(gelu(value).value) : value;
  });
}

template <bool Active>
bool convolve(const Depthwise& layer, const float* x, float* out) {
  const Index bands = layer.bands(), ahead = kPixelsAhead * layer.channels;
  const Index tasks = layer.batch * bands * layer.groups();
  return run_tasks(tasks, 3 * layer.row_vectors(), [&](Index task, Vec* memory) {
    const Band band(layer, bands, task);
    const Ring input(memory, layer);
    const Scaling* after = layer.after ? layer.after + band.first : nullptr;
    for (Index y = band.top - 2; y < band.bottom; ++y) {
      read_row<Active>(layer, band, input, y + 1, x);
      if (y < band.top) continue;
      const Window window(input, y, band.vectors);
      band.walk(y, [=, taps = band.taps](Index at, Index place, Index v, Index left) {
        prefetch(out, at + ahead);
        Vec value = gelu_if<Active>(window.convolved<false>(place, taps[v])).value;
        store(out + at, Active && after ? after[v].forward(value) : value, left);
      });
    }
  });
}

// `d_input` gets the gradient of what the convolution reads, so before it goes back through the
// first norm. `d_taps` is [10, channels]: the kernel's gradient, and then the bias's.
template <bool Active>
bool convolve_backward(const Depthwise& layer, const float* gradient, const float* x,
                       float* d_input, float* d_taps) {
  const Index bands = layer.bands(), vectors = layer.pixels().vectors();
  const Index ahead = kPixelsAhead * layer.channels, part_count = layer.batch * bands;
  Buffer<Vec> totals(part_count * 10 * vectors);
  if (!totals) return false;
  zero(&totals[0], part_count * 10 * vectors);
  auto task = [&](Index number, Vec* memory) {
    const Band band(layer, bands, number);
    const Ring input(memory, layer), d_sum(memory + 3 * layer.row_vectors(), layer);
    const Scaling* after = Active ? layer.after + band.first : nullptr;
    const Taps* taps = band.taps;
    for (Index y = band.top - 3; y <= band.bottom; ++y) {
      read_row<Active>(layer, band, input, y + 1, x);
      if (y < band.top - 1) continue;
      const Window window(input, y, band.vectors), d_window(d_sum, y - 1, band.vectors);
      band.fill(d_sum, y, [=](Index at, Index place, Index v, Index left) {
        prefetch(gradient, at + ahead);
        Vec d_out = load(gradient + at, left);
        if (!Active) return d_out;
        Gelu sum = gelu(window.convolved<false>(place, taps[v]));
        return after[v].backward(d_out, sum.value) * sum.slope;
      });
      for (Index v = 0; band.top <= y && y < band.bottom && v < band.vectors; ++v) {
        Vec sums[10] = {};
        const Vec* row = d_sum.row(y);
        for (Index column = 1; column <= band.width; ++column) {
          const Index place = column * band.vectors + v;
          UNROLLED for (int tap = 0; tap < 9; ++tap) sums[tap] += row[place] * window.at(place, tap);
          sums[9] += row[place];
        }
        Vec* total = totals + band.part * 10 * vectors + band.first + v;
        UNROLLED for (int tap = 0; tap < 10; ++tap) total[tap * vectors] += sums[tap];
      }
      if (y <= band.top) continue;
      band.walk(y - 1, [=](Index at, Index place, Index v, Index left) {
        prefetch(d_input, at + ahead);
        store(d_input + at, d_window.convolved<true>(place, taps[v]), left);
      });
    }
  };
  if (!run_tasks(part_count * layer.groups(), 6 * layer.row_vectors(), task)) return false;
  for (int tap = 0; tap < 10; ++tap) {
    add_up(totals + tap * vectors, part_count, 10 * vectors, layer.channels,
           d_taps + tap * layer.channels);
  }
  return true;
}
