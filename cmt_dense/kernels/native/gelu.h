// The exact GELU, x·Φ(x), and its slope. They are within 2e-7 and 1e-6 of the true values.
//
// Φ(-|x|) is 2^p(|x|), where p is the minimax polynomial for the error of the GELU itself. So
// there is no division, and the slope comes from p's own. Infinity gives NaN.
#pragma once

#include "simd.h"

struct Gelu {
  Vec value, slope;
};

// The compiler drops the slope's arithmetic where only the value is used.
INLINE Gelu gelu(Vec x) {
  constexpr float c1 = -1.15113302f, c2 = -0.458980888f, c3 = -0.0531334359f;
  constexpr float c4 = 0.00790255235f, c5 = -0.000715575862f, c6 = 2.70249525e-05f;
  constexpr float kLn2 = 0.693147181f;
  Vec size = (Vec)((Bits)x & 0x7fffffffu);
  Vec a = smaller(splat(16), size);  // there the tail is 0, and p soon turns upwards
  Vec square = a * a, high = c6 * square + (c5 * a + c4);
  Vec tail = power_of_two((high * square + (c3 * a + c2)) * square + (c1 * a - 1));
  Vec rate = (6 * c6 * kLn2 * a + 5 * c5 * kLn2) * a + 4 * c4 * kLn2;
  rate = ((rate * a + 3 * c3 * kLn2) * a + 2 * c2 * kLn2) * a + c1 * kLn2;
  Vec slope_on_left = tail * (size * rate + 1);
  return {larger(Vec{}, x) - size * tail, x > 0 ? 1 - slope_on_left : slope_on_left};
}

template <bool Active>
INLINE Gelu gelu_if(Vec x) {
  return Active ? gelu(x) : Gelu{x, splat(1)};
}
