// The functions that Python calls through ctypes. Each kernel returns false if memory ran out.
// The arrays are float32 and contiguous, and Python has checked their shapes.
#include "attention.h"
#include "depthwise.h"
#include "matmul.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define NORM_ARGUMENTS(name) \
  const float *name##_gain, const float *name##_shift, float *name##_statistics, \
      Index name##_is_live, double name##_epsilon
#define NORM(name) \
  Norm { name##_gain, name##_shift, name##_statistics, name##_is_live != 0, float(name##_epsilon) }

EXPORT uint32_t source_checksum() { return SOURCE_CHECKSUM; }

// The lanes of the widest vectors that this processor and its operating system can run.
EXPORT int usable_lanes() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

EXPORT void use_pool(decltype(Pool::parallel_for) run, decltype(Pool::count_threads) count) {
  pool = {run, count};
}

EXPORT bool matmul(const float* a, Index a_stride, Index a_is_transposed, const float* b,
                   Index b_stride, Index b_is_transposed, Index rows, Index depth, Index columns,
                   const float* bias, float* out) {
  const Matrix left{a, a_stride, a_is_transposed != 0}, right{b, b_stride, b_is_transposed != 0};
  return Matmul{left, right, rows, depth, columns}.run(bias, out);
}

#define ATTENTION_ARGUMENTS \
  const float *q, const float *k, const float *v, const float *table, Index batch, Index queries, \
      Index heads, Index width, const float *down, Index rows, Index row_rank, \
      const float *across, Index columns, Index column_rank

EXPORT bool attention(ATTENTION_ARGUMENTS, float* out, float* totals) {
  const Resizer by_row(down, rows, row_rank), by_column(across, columns, column_rank);
  const Attention layer{q, k, v, table, by_row, by_column, batch, heads, queries, width};
  return by_row.spans && by_column.spans && attend(layer, out, totals);
}

EXPORT bool attention_backward(ATTENTION_ARGUMENTS, const float* out, const float* totals,
                               const float* gradient, float* d_q, float* d_k, float* d_v,
                               float* d_table, Index shares, Index padded_width) {
  const Resizer by_row(down, rows, row_rank), by_column(across, columns, column_rank);
  const Attention layer{q, k, v, table, by_row, by_column, batch, heads, queries, width};
  const AttentionGradients to{d_q, d_k, d_v, d_table, shares, padded_width};
  return by_row.spans && by_column.spans && attend_backward(layer, out, totals, gradient, to);
}

EXPORT bool batch_norm(const float* x, Index pixels, Index channels, Index with_gelu,
                       NORM_ARGUMENTS(norm), float* out) {
  return (with_gelu ? normalize<true> : normalize<false>)(x, {pixels, channels}, NORM(norm), out);
}

EXPORT bool batch_norm_backward(const float* x, Index pixels, Index channels, Index with_gelu,
                                NORM_ARGUMENTS(norm), const float* gradient, float* d_x,
                                float* d_gain, float* d_shift) {
  auto backward = with_gelu ? normalize_backward<true> : normalize_backward<false>;
  return backward(gradient, x, {pixels, channels}, NORM(norm), d_x, d_gain, d_shift);
}

#define DEPTHWISE_ARGUMENTS \
  const float *x, Index batch, Index height, Index width, Index channels, const float *kernel, \
      const float *bias
#define DEPTHWISE Depthwise{batch, height, width, channels, kernel, bias, nullptr, nullptr}

EXPORT bool depthwise(DEPTHWISE_ARGUMENTS, float* out) { return convolve<false>(DEPTHWISE, x, out); }

EXPORT bool depthwise_backward(DEPTHWISE_ARGUMENTS, const float* gradient, float* d_x,
                               float* d_taps) {
  return convolve_backward<false>(DEPTHWISE, gradient, x, d_x, d_taps);
}

// GELU, norm, depthwise, GELU, norm.
EXPORT bool middle(DEPTHWISE_ARGUMENTS, NORM_ARGUMENTS(first), NORM_ARGUMENTS(second), float* out) {
  Depthwise layer = DEPTHWISE;
  const Pixels map = layer.pixels();
  Scalings before(NORM(first), map), after(NORM(second), map);
  if ((first_is_live && !measure<true>(x, map, first_statistics)) || !before.prepare()) return false;
  layer.before = before;
  if (second_is_live) {
    return convolve<true>(layer, x, out) && normalize<false>(out, map, NORM(second), out);
  }
  layer.after = after;
  return after.prepare() && convolve<true>(layer, x, out);
}

// The caller has the gradients of the second norm's gain and shift from those of the next layer.
EXPORT bool middle_backward(DEPTHWISE_ARGUMENTS, NORM_ARGUMENTS(first), NORM_ARGUMENTS(second),
                            const float* gradient, const float* d_second_gain,
                            const float* d_second_shift, float* d_x, float* d_taps,
                            float* d_first_gain, float* d_first_shift) {
  Depthwise layer = DEPTHWISE;
  const Pixels map = layer.pixels();
  Scalings before(NORM(first), map), after(NORM(second), map);
  if (!before.prepare() || !after.prepare()) return false;
  after.prepare_backward(d_second_gain, d_second_shift);
  layer.before = before, layer.after = after;
  return convolve_backward<true>(layer, gradient, x, d_x, d_taps) &&
         normalize_backward<true>(d_x, x, map, NORM(first), d_x, d_first_gain, d_first_shift);
}
