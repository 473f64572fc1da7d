// BatchNorm of a channels-last map or, if `Active`, of its GELU, which is never stored.
#pragma once

#include <math.h>

#include "gelu.h"
#include "tasks.h"

// A map as [pixels, channels], cut into runs of pixels that do not depend on the threads.
struct Pixels {
  Index count, channels;

  Index vectors() const { return parts(channels, kLanes); }
  Index run() const { return least(2048, most(most(32, 16384 / channels), count / 256)); }
  Index runs() const { return parts(count, run()); }
  Index run_length(Index n) const { return least(run(), count - n * run()); }

  // visit(offset, vector, channels left) for each vector of run `n`, in the order of memory.
  template <class Visit>
  INLINE void walk(Index n, Visit visit) const {
    const Index width = channels, end = (n * run() + run_length(n)) * width;
    for (Index pixel = n * run() * width; pixel < end; pixel += width) {
      Index c = 0, v = 0;
      for (; c + kLanes <= width; c += kLanes, ++v) visit(pixel + c, v, kLanes);
      if (c < width) visit(pixel + c, v, width - c);
    }
  }
};

// What a norm does to one vector of channels.
struct Scaling {
  Vec mean, spread, scale, shift;  // `spread` is 1 / the deviation
  Vec slope, offset;               // the gradient that comes by way of live statistics

  INLINE Vec forward(Vec x) const { return x * scale + shift; }
  INLINE Vec backward(Vec gradient, Vec x) const {
    return gradient * scale + ((x - mean) * slope + offset);
  }
};

struct Norm {
  const float *gain, *shift;
  float* statistics;  // [2, channels]: the mean and the variance
  bool is_live;       // whether those are the batch's own
  float epsilon;
};

class Scalings : public Buffer<Scaling> {
 public:
  Scalings(const Norm& norm, Pixels map) : Buffer(map.vectors()), norm_(norm), map_(map) {}

  // Once the statistics are known. False means out of memory.
  [[nodiscard]] bool prepare() {
    for (Index c = 0; *this && c < map_.channels; c += kLanes) {
      const Index left = map_.channels - c;
      Vec mean = load(norm_.statistics + c, left);
      Vec variance = load(norm_.statistics + map_.channels + c, left);
      Vec spread = 1 / by_lane(variance + norm_.epsilon, sqrtf);
      Vec scale = load(norm_.gain + c, left) * spread;
      Vec shift = load(norm_.shift + c, left) - mean * scale;
      (*this)[c / kLanes] = {mean, spread, scale, shift, Vec{}, Vec{}};
    }
    return *this;
  }

  // The gradients of the gain and the shift also give those of live statistics.
  void prepare_backward(const float* d_gain, const float* d_shift) {
    for (Index c = 0; norm_.is_live && c < map_.channels; c += kLanes) {
      Scaling& s = (*this)[c / kLanes];
      Vec share = s.scale * (-1.0f / map_.count);
      s.slope = share * s.spread * load(d_gain + c, map_.channels - c);
      s.offset = share * load(d_shift + c, map_.channels - c);
    }
  }

 private:
  Norm norm_;
  Pixels map_;
};

// Each run sums its differences from its first pixel, so a large mean costs no precision.
template <bool Active>
bool measure(const float* x, Pixels map, float* statistics) {
  const Index vectors = map.vectors(), padded = vectors * kLanes;
  Buffer<Vec> runs(map.runs() * 3 * vectors);
  Buffer<double> totals(2 * padded);
  if (!runs || !totals) return false;
  bool is_done = run_tasks(map.runs(), 0, [=, all = &runs[0]](Index n, Vec*) {
    Vec *pivots = all + n * 3 * vectors, *sums = pivots + vectors, *squares = sums + vectors;
    for (Index c = 0; c < map.channels; c += kLanes) {
      Vec first = load(x + n * map.run() * map.channels + c, map.channels - c);
      pivots[c / kLanes] = gelu_if<Active>(first).value;
    }
    zero(sums, 2 * vectors);
    map.walk(n, [=](Index at, Index v, Index left) {
      Vec difference = gelu_if<Active>(load(x + at, left)).value - pivots[v];
      sums[v] += difference;
      squares[v] += difference * difference;
    });
  });
  if (!is_done) return false;
  double *sums = totals, *squares = sums + padded;
  zero(sums, 2 * padded);
  for (Index n = 0; n < map.runs(); ++n) {
    const float* run = reinterpret_cast<float*>(runs + n * 3 * vectors);
    const double length = map.run_length(n);
    for (Index c = 0; c < padded; ++c) {
      double pivot = run[c], sum = run[padded + c];
      sums[c] += length * pivot + sum;
      squares[c] += (length * pivot + 2 * sum) * pivot + run[2 * padded + c];
    }
  }
  for (Index c = 0; c < map.channels; ++c) {
    double mean = sums[c] / map.count, variance = squares[c] / map.count - mean * mean;
    statistics[c] = mean;
    statistics[map.channels + c] = variance < 0 ? 0 : variance;
  }
  return true;
}

// `out` may be `x`.
template <bool Active>
bool normalize(const float* x, Pixels map, const Norm& norm, float* out) {
  Scalings scalings(norm, map);
  if ((norm.is_live && !measure<Active>(x, map, norm.statistics)) || !scalings.prepare()) {
    return false;
  }
  return run_tasks(map.runs(), 0, [=, s = &scalings[0]](Index n, Vec*) {
    map.walk(n, [=](Index at, Index v, Index left) {
      store(out + at, s[v].forward(gelu_if<Active>(load(x + at, left)).value), left);
    });
  });
}

// to[c] = the sum of value c in `count` partial results, which are `stride` vectors apart.
inline void add_up(const Vec* partial, Index count, Index stride, Index channels, float* to) {
  for (Index c = 0; c < channels; c += kLanes) {
    Vec sum{};
    for (Index n = 0; n < count; ++n) sum += partial[n * stride + c / kLanes];
    store(to + c, sum, channels - c);
  }
}

// `d_x` may be `gradient`.
template <bool Active>
bool normalize_backward(const float* gradient, const float* x, Pixels map, const Norm& norm,
                        float* d_x, float* d_gain, float* d_shift) {
  const Index vectors = map.vectors();
  Scalings scalings(norm, map);
  Buffer<Vec> runs(map.runs() * 2 * vectors);
  if (!runs || !scalings.prepare()) return false;
  const Scaling* s = scalings;
  const bool is_live = norm.is_live;
  bool is_done = run_tasks(map.runs(), 0, [=, all = &runs[0]](Index n, Vec*) {
    Vec *gains = all + n * 2 * vectors, *shifts = gains + vectors;
    zero(gains, 2 * vectors);
    map.walk(n, [=](Index at, Index v, Index left) {
      Vec d_out = load(gradient + at, left);
      Gelu input = gelu_if<Active>(load(x + at, left));
      gains[v] += d_out * (input.value - s[v].mean);
      shifts[v] += d_out;
      if (!is_live) store(d_x + at, d_out * s[v].scale * input.slope, left);
    });
    for (Index v = 0; v < vectors; ++v) gains[v] *= s[v].spread;
  });
  if (!is_done) return false;
  add_up(runs, map.runs(), 2 * vectors, map.channels, d_gain);
  add_up(runs + vectors, map.runs(), 2 * vectors, map.channels, d_shift);
  scalings.prepare_backward(d_gain, d_shift);
  return !is_live || run_tasks(map.runs(), 0, [=](Index n, Vec*) {
    map.walk(n, [=](Index at, Index v, Index left) {
      Gelu input = gelu_if<Active>(load(x + at, left));
      store(d_x + at, s[v].backward(load(gradient + at, left), input.value) * input.slope, left);
    });
  });
}
