// Vectors of floats, as wide as the compiler's flags allow. GCC and Clang both take this syntax.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index parts(Index whole, Index part) { return (whole + part - 1) / part; }

INLINE Vec splat(float value) { return value - Vec{}; }

INLINE Vec load(const float* from) {
  Vec value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, Vec value) { memcpy(to, &value, sizeof value); }

// These two touch only the first `count` floats, if that is less than a vector. Spare lanes are 0.
INLINE Vec load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
#else
  return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

INLINE void store(float* to, Vec value, Index count) {
  if (count >= kLanes) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#else
  UNROLLED for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

// The place may be outside the array.
INLINE void prefetch(const float* array, Index offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + 4 * offset));
}

// Both give `b` if either is NaN, so a value that must stay NaN goes second.
#if defined(__AVX512F__)
INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif defined(__AVX2__)
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif

template <class Function>
INLINE Vec by_lane(Vec x, Function function) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}

INLINE float sum_of_lanes(Vec x) {
  float sum = 0;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

// 2^x for x up to 127, with a relative error of 2e-7. It is 0 from -127 down, and keeps NaN.
INLINE Vec power_of_two(Vec x) {
#if defined(__AVX512F__)
  Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  // Adding this leaves the nearest integer, with the exponent's offset, in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = larger(splat(-127), x);
  Vec rounded = x + kRounder, f = x - (rounded - kRounder);
#endif
  // The minimax polynomial for 2^f from -0.5 to 0.5, in pairs of terms that run side by side.
  Vec square = f * f, high = 0.00132647375f * f + 0.00967151259f;
  Vec p = (high * square + (0.0555073371f * f + 0.240222421f)) * square + (0.693146978f * f + 1);
#if defined(__AVX512F__)
  return _mm512_scalef_ps(p, x - f);
#else
  return p * (Vec)((Bits)rounded << 23);
#endif
}

// Half of the lanes of `a` and `b`, taken in turns from lane `First` on.
template <int First, int... Lane>
INLINE Vec interleaved(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLLED for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec mixed[kLanes];
    UNROLLED for (int row = 0; row < kHalf; ++row) {
      mixed[2 * row] = interleaved<0>(square[row], square[row + kHalf], lanes);
      mixed[2 * row + 1] = interleaved<kHalf>(square[row], square[row + kHalf], lanes);
    }
    UNROLLED for (int row = 0; row < kLanes; ++row) square[row] = mixed[row];
  }
}
