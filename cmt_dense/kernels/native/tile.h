// Attention works on a tile of queries at a time, with one query in each lane of its vectors.
#pragma once

#include "simd.h"

constexpr int kTileVectors = 3, kTile = kTileVectors * kLanes;

// One number for each query of a tile.
struct Line {
  Vec v[kTileVectors];
};

#define EACH_VECTOR(i) UNROLLED for (int i = 0; i < kTileVectors; ++i)

INLINE float* floats(Line* lines) { return reinterpret_cast<float*>(lines); }

// Transposes `count` rows of `width` floats, `stride` apart, into `width` lines, times `factor`.
inline void read_tile(Line* lines, const float* rows, Index count, Index width, Index stride,
                      float factor) {
  for (int v = 0; v < kTileVectors; ++v) {
    for (Index column = 0; column < width; column += kLanes) {
      Vec square[kLanes];
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        Index row = v * kLanes + lane;
        square[lane] = row < count ? load(rows + row * stride + column, width - column) : Vec{};
      }
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        if (column + lane < width) lines[column + lane].v[v] = square[lane] * factor;
      }
    }
  }
}

// The way back, with a factor for each query.
inline void write_tile(const Line* lines, float* rows, Index count, Index width, Index stride,
                       const Line& factor) {
  for (int v = 0; v < kTileVectors; ++v) {
    for (Index column = 0; column < width; column += kLanes) {
      Vec square[kLanes];
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = column + lane < width ? lines[column + lane].v[v] * factor.v[v] : Vec{};
      }
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        Index row = v * kLanes + lane;
        if (row < count) store(rows + row * stride + column, square[lane], width - column);
      }
    }
  }
}

INLINE Line line_of(float value) {
  Line line;
  EACH_VECTOR(v) line.v[v] = splat(value);
  return line;
}
