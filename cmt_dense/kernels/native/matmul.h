// C = A·B + bias, for the tall and narrow matrices of linear layers and their gradients.
//
// A task copies a block of B into its cache, laid out as the registers will read it, and streams
// a band of A's rows past it. Widths need not be multiples of anything.
#pragma once

#include <numeric>

#include "product.h"
#include "tasks.h"

constexpr Index kBlockDepth = 256, kBlockVectors = 256 / kLanes;  // half of a small second cache
constexpr int kBlockRows = 6, kPanelVectors = kSums / kBlockRows;
constexpr Index kGatheredRows = 48;  // of a transposed A, at a time
constexpr Index kLeastRowsOfTask = 96, kLeastDepthOfTask = 512;  // to repay the copy of B

struct Matrix {
  const float* values;
  Index stride;
  bool is_transposed;  // whether memory runs down its columns
};

// The part `n` of `count` nearly equal parts.
struct Range {
  Range(Index whole, Index n, Index count)
      : first(n * whole / count), size((n + 1) * whole / count - first) {}
  Index first, size;
};

// A few vectors of B's columns, and where their products go.
struct Panel {
  Index a_row, a_column, depth;
  const float* b;  // [depth, its vectors]
  Index c_row, columns_left;
  const float* start;  // the bias, or null
  bool adds_to_c;
};

template <int Rows, int Vectors>
void multiply_panel(const Panel& p, const float* a, float* c) {
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; v += 16 / kLanes) prefetch(c, r * p.c_row + v * kLanes);
  }
  Vec sums[Rows][Vectors];
  sum_products(sums, a, p.a_row, p.a_column, p.b, Vectors * kLanes, p.depth);
  UNROLLED for (int v = 0; v < Vectors; ++v) {
    const Index left = v + 1 < Vectors ? kLanes : p.columns_left - v * kLanes;
    const Vec bias = p.start ? load(p.start + v * kLanes, left) : Vec{};
    UNROLLED for (int r = 0; r < Rows; ++r) {
      float* place = c + r * p.c_row + v * kLanes;
      store(place, sums[r][v] + (p.adds_to_c ? load(place, left) : bias), left);
    }
  }
}

template <int Rows = kBlockRows, int Vectors = kPanelVectors>
INLINE void multiply_panel(const Panel& p, const float* a, float* c, Index rows, Index vectors) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_panel<Rows - 1, Vectors>(p, a, c, rows, vectors);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_panel<Rows, Vectors - 1>(p, a, c, rows, vectors);
  }
  multiply_panel<Rows, Vectors>(p, a, c);
}

// to[d, v] = a vector of row `depth.first + d` of B, from column `first` on. Spare lanes are 0.
inline void gather(Matrix b, Range depth, Index first, Index columns, Index vectors, Vec* to) {
  if (!b.is_transposed) {
    const float* row = b.values + depth.first * b.stride + first;
    for (Index d = 0; d < depth.size; ++d, row += b.stride) {
      for (Index v = 0; v < vectors; ++v) {
        prefetch(row, 8 * b.stride + v * kLanes);
        *to++ = load(row + v * kLanes, columns - first - v * kLanes);
      }
    }
    return;
  }
  for (Index v = 0; v < vectors; ++v, first += kLanes) {
    for (Index d = 0; d < depth.size; d += kLanes) {
      Vec square[kLanes];
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        const Index at = (first + lane) * b.stride + depth.first + d;
        square[lane] = first + lane < columns ? load(b.values + at, depth.size - d) : Vec{};
      }
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        if (d + lane < depth.size) to[(d + lane) * vectors + v] = square[lane];
      }
    }
  }
}

// The same for `kGatheredRows` rows of a transposed A: to[block of rows, d, row].
inline void gather_rows(Matrix a, Range depth, Index top, Index rows, float* to) {
  const Index count = least(kGatheredRows, rows - top), whole = count / kBlockRows * kBlockRows;
  const float* from = a.values + depth.first * a.stride + top;
  for (Index d = 0; d < depth.size; ++d, from += a.stride, to += kBlockRows) {
    UNROLLED for (Index r = 0; r <= kGatheredRows; r += 16) prefetch(from, 8 * a.stride + r);
    for (Index r = 0; r < whole; r += kBlockRows) {
      memcpy(to + r * depth.size, from + r, kBlockRows * sizeof(float));
    }
    for (Index r = whole; r < count; ++r) to[whole * depth.size + r - whole] = from[r];
  }
}

struct Matmul {
  Matrix a, b;
  Index rows, depth, columns;

  static constexpr Index kScratch = kBlockDepth * (kBlockVectors + kGatheredRows / kLanes);

  // One block of B times a band of A. The first block of a sum overwrites C.
  void add_block(Range band, Range deep, Range block, const float* bias, bool is_first, float* c,
                 Vec* scratch) const {
    const Index count = parts(block.size, kPanelVectors);
    Panel panels[kBlockVectors / kPanelVectors];
    Index firsts[kBlockVectors / kPanelVectors], widths[kBlockVectors / kPanelVectors];
    const Index a_row = a.is_transposed ? 1 : a.stride;
    const Index a_column = a.is_transposed ? kBlockRows : 1;
    for (Index n = 0; n < count; ++n) {
      const Range vectors(block.size, n, count);
      const Index first = firsts[n] = (block.first + vectors.first) * kLanes;
      Vec* packed = scratch + vectors.first * deep.size;
      gather(b, deep, first, columns, widths[n] = vectors.size, packed);
      panels[n] = {a_row,   a_column,        deep.size, reinterpret_cast<float*>(packed),
                   columns, columns - first, bias ? bias + first : nullptr, !is_first};
    }
    float* gathered = reinterpret_cast<float*>(scratch + kBlockDepth * kBlockVectors);
    for (Index done = 0; done < band.size; done += kBlockRows) {
      const Index top = band.first + done;
      const float* from = gathered + done % kGatheredRows * deep.size;
      if (!a.is_transposed) {
        from = a.values + top * a.stride + deep.first;
      } else if (done % kGatheredRows == 0) {
        gather_rows(a, deep, top, rows, gathered);
      }
      for (Index n = 0; n < count; ++n) {
        for (Index r = n; !a.is_transposed && r < kBlockRows; r += count) {
          for (Index d = 0; d < deep.size; d += 16) prefetch(from, (kBlockRows + r) * a_row + d);
        }
        multiply_panel(panels[n], from, c + top * columns + firsts[n], band.size - done, widths[n]);
      }
    }
  }

  // `bias` may be null.
  bool run(const float* bias, float* c) const {
    const Index threads = thread_count(), vectors = parts(columns, kLanes), size = rows * columns;
    // Each task copies its own B, so there are as few as give every thread the same work.
    auto evening = [=](Index tasks) { return threads / std::gcd(threads, tasks); };
    Index blocks = parts(vectors, kBlockVectors);
    // A weight's gradient is small and deep, so its tasks take shares of the sum first.
    const Index deepest = a.is_transposed && depth > rows ? depth / kLeastDepthOfTask : 1;
    const Index shares = most(1, least(evening(blocks), deepest));
    const Index bands = most(1, least(evening(blocks * shares), rows / kLeastRowsOfTask));
    blocks = most(blocks, least(parts(threads, bands * shares), parts(vectors, kPanelVectors)));
    Buffer<float> others((shares - 1) * size);
    auto task = [&](Index n, Vec* scratch) {
      const Index number = n / blocks / bands;
      const Range block(vectors, n % blocks, blocks), band(rows, n / blocks % bands, bands);
      const Range share(depth, number, shares);
      float* to = number ? others + (number - 1) * size : c;
      for (Index step = 0, steps = parts(share.size, kBlockDepth); step < steps; ++step) {
        Range deep(share.size, step, steps);
        deep.first += share.first;
        add_block(band, deep, block, number ? nullptr : bias, step == 0, to, scratch);
      }
    };
    if (!others || !run_tasks(blocks * bands * shares, kScratch, task)) return false;
    for (Index share = 1; share < shares; ++share) {
      for (Index at = 0; at < size; ++at) c[at] += others[(share - 1) * size + at];
    }
    return true;
  }
};
