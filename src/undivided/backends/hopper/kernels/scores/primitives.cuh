// What the code that score_code.py writes for a user's function is made of.
//
// Integers wrap around, since a compiler may drop the clamp of an index that could only be needed after an overflow.
// Nothing here becomes a call, which would make ptxas serialise the products.
#pragma once
#include "common/ptx.cuh"

// One query and one key of a call. `arguments` are those of expressions/tensors.py.
struct Pair {
  const i64* arguments;
  int b, h, p, j;
  float gain;  // from the product to the score
};

// For what a value has to be worked out.
enum Level { HEAD, QUERY, KEY, DISTANCE, EACH_SCORE };

// Values of any type, on their way from where they are worked out to the scores that need them.
template <int N> struct Words {
  u32 words[N ? N : 1];

  template <class T> DEVICE void set(int at, T x) { memcpy(words + at, &x, sizeof(T)); }
  template <class T> DEVICE T get(int at) const {
    T x;
    memcpy(&x, words + at, sizeof(T));
    return x;
  }
};

// ---- Memory

template <class T> DEVICE T load_at(i64 address) { return __ldg(reinterpret_cast<const T*>(address)); }
DEVICE float widen_bf16(u32 bits) { return __uint_as_float(bits << 16); }
DEVICE float widen_f16(u32 bits) { return widen_f16_pair(bits).x; }
DEVICE float round_to_f16(float x) { return widen_f16(round_pair<true>(x, x)); }
DEVICE float round_to_bf16(float x) {
  Element bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return widen_bf16(bits);
}

// ---- Integers

template <class T> using Unsigned = Select<sizeof(T) == 8, u64, u32>;

template <class T> DEVICE T wrapping_add(T x, T y) { return Unsigned<T>(x) + Unsigned<T>(y); }
template <class T> DEVICE T wrapping_sub(T x, T y) { return Unsigned<T>(x) - Unsigned<T>(y); }
template <class T> DEVICE T wrapping_mul(T x, T y) { return Unsigned<T>(x) * Unsigned<T>(y); }
template <class T> DEVICE T wrapping_abs(T x) { return x < 0 ? wrapping_sub<T>(0, x) : x; }
template <class T> DEVICE T shift_left(T x, T y) { return Unsigned<T>(y) < 8 * sizeof(T) ? Unsigned<T>(x) << y : 0; }
template <class T> DEVICE T shift_right(T x, T y) { return x >> min(Unsigned<T>(y), Unsigned<T>(8 * sizeof(T) - 1)); }

DEVICE int quotient(int x, int y) { return x / y; }
DEVICE i64 quotient(i64 x, i64 y) {
  u64 rest = wrapping_abs(x), divisor = wrapping_abs(y), whole = 0;
  if ((rest | divisor) >> 32 == 0) {
    whole = u32(rest) / u32(divisor);
  } else {
    ROLLED for (int bit = 63; bit >= 0; --bit) {
      bool fits = rest >> bit >= divisor;
      rest -= fits ? divisor << bit : 0;
      whole = 2 * whole + fits;
    }
  }
  return (x ^ y) < 0 ? 0 - whole : whole;
}

// From a rest with the sign of the dividend to one with that of the divisor.
template <class T> DEVICE bool has_other_sign(T rest, T y) { return (rest != 0) & ((rest < 0) != (y < 0)); }
template <class T> DEVICE T with_sign_of(T rest, T y) { return has_other_sign(rest, y) ? rest + y : rest; }

template <class T> DEVICE T integer_power(T x, T y) {
  T power = y >= 0 || x == 1 || x == -1;
  ROLLED for (Unsigned<T> bits = y < 0 ? y & 1 : y; bits; bits /= 2, x = wrapping_mul(x, x))
    power = bits % 2 ? wrapping_mul(power, x) : power;
  return power;
}

// ---- Floats. A product that ends a function is rounded by itself, so that no addition takes it in.

DEVICE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE double minimum(double x, double y) { return x != x || x < y ? x : y; }
DEVICE double maximum(double x, double y) { return x != x || x > y ? x : y; }

DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each takes one step of Newton's method, which rounds correctly wherever all its terms are normal numbers.
DEVICE float divide_exactly(float x, float y) {
  float rough = reciprocal_approx(y), reciprocal = fmaf(rough, fmaf(-y, rough, 1), rough);
  float guess = __fmul_rn(x, reciprocal), refined = fmaf(fmaf(-y, guess, x), reciprocal, guess);
  return refined == refined ? refined : __fmul_rn(x, rough);
}
DEVICE float sqrt_exactly(float x) {
  float reciprocal = rsqrtf(x), guess = __fmul_rn(x, reciprocal);
  float refined = fmaf(fmaf(-guess, guess, x), 0.5f * reciprocal, guess);
  return refined == refined ? refined : sqrtf(x);
}

// The special-function unit loses digits outside (-pi, pi).
DEVICE float within_a_turn(float angle) {
  float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

// Near 0, where the plain forms cancel, a series takes over. CUDA's own functions branch.
DEVICE float log1p_approx(float x) {
  float series = __fmul_rn(fmaf(fmaf(fmaf(x, -1.f / 4, 1.f / 3), x, -1.f / 2), x, 1), x);
  float plain = __fmul_rn(__log2f(__fadd_rn(1, x)), LN_2);
  return fabsf(x) < 0.04f ? series : plain;
}
DEVICE float expm1_approx(float x) {
  float series = __fmul_rn(fmaf(fmaf(fmaf(x, 1.f / 24, 1.f / 6), x, 1.f / 2), x, 1), x);
  float plain = exp2_approx(x * LOG2_E) - 1;
  return fabsf(x) < 0.08f ? series : plain;
}

DEVICE float power_approx(float x, float y) {
  float size = exp2_approx(y * __log2f(fabsf(x))), parity = fabsf(y - 2 * rintf(y / 2));
  float sign = parity == 0 ? 1 : parity == 1 ? -1 : __int_as_float(0x7fffffff);
  return (y == 0) | (x == 1) ? 1 : __fmul_rn(size, x < 0 ? sign : 1);
}

// The chain rule. A hidden pair has a gradient of 0, and may have any derivative.
DEVICE float chained(float gradient, float derivative) { return gradient != 0 ? gradient * derivative : gradient; }
