// Products of small matrices that are already in the cache.
#pragma once

#include "simd.h"

// C = kept·C + A·B. Vectors run along the rows of B and C, and each value of A is broadcast, so A
// may have any strides, and nothing is summed across lanes.
struct Product {
  const float* a;
  Index a_row, a_column;  // strides, in floats
  const float* b;
  float* c;
  Index row;  // the stride of B's and C's rows
  Index depth;
  const Vec* kept;  // a factor for each vector of a block, or null to overwrite C
};

constexpr int kSums = kRegisters * 3 / 4;  // the rest hold a row of B and a value of A
constexpr int kWidestBlock = kRegisters == 32 ? 4 : 3;

template <int Rows, int Vectors>
INLINE void sum_products(Vec (&sums)[Rows][Vectors], const float* a, Index a_row, Index a_column,
                         const float* b, Index b_row, Index depth) {
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec{};
  }
  for (; depth > 0; --depth, a += a_column, b += b_row) {
    Vec factors[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) factors[v] = load(b + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      Vec value = splat(a[r * a_row]);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] += value * factors[v];
    }
  }
}

template <int Rows, int Vectors>
void multiply_block(const Product& p, const float* a, const float* b, float* c) {
  const Index row = p.row;
  Vec sums[Rows][Vectors];
  sum_products(sums, a, p.a_row, p.a_column, b, row, p.depth);
  const Vec* kept = p.kept;
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      float* place = c + r * row + v * kLanes;
      store(place, kept ? sums[r][v] + kept[v] * load(place) : sums[r][v]);
    }
  }
}

// The first `rows` rows of `Vectors` vectors, from the float `column` on.
template <int Vectors, int Rows = (kSums / Vectors < 8 ? kSums / Vectors : 8)>
void multiply_strip(const Product& p, Index rows, Index column = 0, Index top = 0) {
  for (; top + Rows <= rows; top += Rows) {
    multiply_block<Rows, Vectors>(p, p.a + top * p.a_row, p.b + column, p.c + top * p.row + column);
  }
  if constexpr (Rows > 1) {
    if (top < rows) multiply_strip<Vectors, Rows - 1>(p, rows, column, top);
  }
}

// C += A·B, for any number of vectors.
inline void add_product(Product p, Index rows, Index vectors) {
  const Vec ones[] = {splat(1), splat(1), splat(1), splat(1)};
  p.kept = ones;
  for (Index done = 0, strips = parts(vectors, kWidestBlock); strips > 0; --strips) {
    Index wide = parts(vectors - done, strips), column = done * kLanes;
    if (wide == 1) multiply_strip<1>(p, rows, column);
    else if (wide == 2) multiply_strip<2>(p, rows, column);
    else if (wide == 3) multiply_strip<3>(p, rows, column);
    else multiply_strip<kWidestBlock>(p, rows, column);
    done += wide;
  }
}
