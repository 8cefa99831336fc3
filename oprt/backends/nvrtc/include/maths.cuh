// The primitives that are not a C++ operator or a CUDA function of the same name.
#pragma once
#include "elements.cuh"
#include "philox.cuh"

namespace oprt {

// Unlike fminf and fmaxf, these pass NaN on.
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
INLINE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
INLINE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }

template <class T> constexpr bool is_floating = is_same<T, float> || is_same<T, double>;

// C++ leaves a shift past the width undefined. As in NumPy, a negative one counts as that.
template <class T> INLINE T left_shift(T x, T y) { return uint64(y) < 8 * sizeof(T) ? T(uint64(x) << y) : 0; }
template <class T> INLINE T right_shift(T x, T y) { return x >> (uint64(y) < 8 * sizeof(T) ? y : 8 * sizeof(T) - 1); }

// NumPy's fmod, % and //. C++ leaves an integer's division by 0 undefined, and the least one's by -1.
template <class T> INLINE T truncated_mod(T x, T y) {
  if constexpr (is_floating<T>) return fmod(x, y);
  else return y == 0 || y == -1 ? 0 : x % y;
}
template <class T> INLINE bool was_rounded_up(T rest, T y) { return y < 0 ? rest > 0 : rest < 0; }
template <class T> INLINE T floored_mod(T x, T y) {
  const T rest = truncated_mod(x, y), floored = was_rounded_up(rest, y) ? rest + y : rest;
  if constexpr (is_floating<T>) return copysign(floored, y);  // For a zero.
  else return floored;
}
template <class T> INLINE T floor_divide(T x, T y) {
  const T rest = truncated_mod(x, y), excess = was_rounded_up(rest, y);
  if constexpr (is_floating<T>) {
    // floor(x / y) would be one too many where the quotient rounds up to a whole number.
    const T near = (x - rest) / y - excess, whole = floor(near);
    if (y == 0) return x / y;
    return near == 0 ? copysign(T(0), x / y) : near - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return y == 0 ? 0 : y == -1 ? T(0 - uint64(x)) : x / y - excess;
  }
}

// A key that orders by x, with NaN greatest, and then by earliest position. That goes in the lower
// half of an int64 or, in an int32, in the 13 bits that a 16-bit float leaves at zero.
template <class Key> INLINE Key ranking(int32 x, int32 position) {
  if constexpr (sizeof(Key) == 4) return (x | 0x1fff) ^ position;
  else return Key(uint64(uint32(x)) << 32 | uint32(~position));
}
template <class Key> INLINE Key ranking(float x, int32 position) {
  asm("add.rn.f32 %0, %0, 0f00000000;" : "+f"(x));  // It makes -0 +0, and every NaN 0x7fffffff.
  const int32 bits = __float_as_int(x);
  return ranking<Key>(bits ^ (bits >> 31 & 0x7fffffff), position);
}

template <class T> INLINE T power(T x, T y) {
  if constexpr (is_floating<T>) {
    if (y == 2) return x * x;
    const T result = pow(x, y);
    // In float64, CUDA's misses whole results by a bit or two.
    const bool is_whole = is_same<T, double> && x == rint(x) && y == rint(y) && y > 0 &&
                          fabs(result) > 1 && fabs(result) <= 0x1p53;
    return is_whole ? T(power(int64(x), int64(y))) : result;
  } else {
    if (y < 0) return x == 1 || x == -1 ? (y & 1 ? x : 1) : 0;
    uint64 result = 1;  // Unsigned, so that overflow wraps.
    for (uint64 square = x; y; y >>= 1, square *= square) result *= y & 1 ? square : 1;
    return T(result);
  }
}

// Rounds x to the type To, and gives it in the type that To is computed in.
template <class To, class From> INLINE Computed<To> cast(From x) {
  if constexpr (is_same<To, float16> && is_same<From, double>) {
    float16 rounded;  // Directly, since going through float would round twice.
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(rounded.bits) : "d"(x));
    return widen(rounded);
  } else if constexpr (is_same<To, bfloat16>) {
    return __uint_as_float(narrow_pair<To>(0.f, float(x)));  // Already in float32's upper half.
  } else if constexpr (is_same<To, int32> || is_same<To, int64>) {
    return x == x ? To(x) : 0;
  } else {
    return widen(narrow<To>(Computed<To>(x)));
  }
}

// The hardware's approximations, good to about an ulp. `ftz` reads subnormal numbers as zero.
#define OPRT_INSTRUCTION(name, instruction)    \
  INLINE float name(float x) {                 \
    asm(instruction ".f32 %0, %0;" : "+f"(x)); \
    return x;                                  \
  }
OPRT_INSTRUCTION(exp2_of_normal, "ex2.approx.ftz")
OPRT_INSTRUCTION(log2_of_normal, "lg2.approx.ftz")
OPRT_INSTRUCTION(reciprocal_of_normal, "rcp.approx.ftz")

// IEEE division, less its test for a divisor that is tiny or huge.
INLINE float reciprocal_of_moderate(float y) {
  const float estimate = reciprocal_of_normal(y);
  return fmaf(fmaf(-y, estimate, 1), estimate, estimate);
}
INLINE float divide_by_moderate(float x, float y) {
  const float reciprocal = reciprocal_of_moderate(y), quotient = x * reciprocal;
  const float corrected = fmaf(fmaf(-y, quotient, x), reciprocal, quotient);
  return isfinite(quotient) ? corrected : quotient;
}

// For a constant y >= 1, whose reciprocal is worked out once (Brisebarre, Muller and Raina). It is
// correctly rounded unless x is under 2^-102.
INLINE float divide_by_constant(float x, float y) {
  const float reciprocal = 1 / y, quotient = x * reciprocal;
  const float excess = fminf(fmaf(y, quotient, -x), 0x1p127f);  // An infinite x gives NaN here.
  return fmaf(-excess, reciprocal, quotient);
}

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// Coefficients go from the constant term up.
INLINE float polynomial(float, float constant) { return constant; }
template <class... Rest> INLINE float polynomial(float x, float constant, Rest... rest) {
  return fmaf(polynomial(x, rest...), x, constant);
}

// Half the instructions of CUDA's logf. The hardware's error is absolute, so near 1 a series takes over.
INLINE double logarithm(double x) { return log(x); }
INLINE float logarithm(float x) {
  const float t = x - 1;  // The minimax fit is of (log(1 + t) - t) / t^2.
  const float fit = polynomial(t, -0.499999361f, 0.333331981f, -0.250078189f, 0.200111686f,
                               -0.164159613f, 0.13995808f, -0.153885375f, 0.140263533f);
  const float near = fmaf(t * fit, t, t), far = __logf(x);
  return fabsf(t) < 1 / 3.f ? near : far;
}

// As exact as CUDA's erff, within 2 ulp, in two thirds of the instructions.
INLINE double error_function(double x) { return erf(x); }
INLINE float error_function(float x) {
  // Minimax fits of erf(x) / x - 1, and of log2(erfc(a)) / a. From 4 on the result rounds to 1.
  const float series = polynomial(x * x, 0.128379154f, -0.376125233f, 0.112821407f, -0.026778904f,
                                  0.005011955f, -0.000609031719f);
  const float a = fminf(fabsf(x), 4);
  const float fit = polynomial(a, -1.6282791f, -0.916397118f, -0.153155026f, 0.0341839383f,
                               -0.00520857681f, 0.000454232793f, -1.50506372e-05f);
  const float near = fmaf(series, x, x), far = copysignf(1 - exp2_of_normal(a * fit), x);
  return fabsf(x) > 0.9f ? far : near;
}

// CUDA's erfcf is as exact in the tail as if x had no rounding error, for twice the instructions.
INLINE double complementary_erf(double x) { return erfc(x); }
INLINE float complementary_erf(float x) {
  const float t = reciprocal_of_normal(fmaf(0.4f, fabsf(x), 1));
  // A minimax fit of log2(erfc(|x|) exp(x^2) / t).
  const float fit = polynomial(t, -2.14682159f, 1.43037807f, 0.674136245f, 0.0816889153f,
                               0.1242057f, 0.415009866f, -1.30789088f, 0.955530799f, -0.226237167f);
  const float tail = t * exp2_of_normal(fmaf(x * x, -LOG2_E, fit));
  return x < 0 ? 2 - tail : tail;
}

template <class T> INLINE T erf_gelu(T x) {
  const T gate = T(0.5) * complementary_erf(x * T(-0.7071067811865476));
  return (gate == 0 ? 0 : x) * gate;
}

// For results that have only 16 bits. Each errs by a fraction of float16's rounding, and results
// under 1.2e-38 may be zero. A 16-bit element leaves room for about 20 instructions, which CUDA's
// own functions would exceed.
namespace quick {

OPRT_INSTRUCTION(sqrt, "sqrt.approx")
OPRT_INSTRUCTION(rsqrt, "rsqrt.approx")
#undef OPRT_INSTRUCTION

INLINE float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float exp(float x) { return exp2_of_normal(x * LOG2_E); }
INLINE float log(float x) { return __logf(x); }

// These four switch to a series near zero, where the closed form cancels.
INLINE float expm1(float x) {
  const float series = x * fmaf(x, 0.5f, 1), closed = exp(x) - 1;
  return fabsf(x) < 0.01f ? series : closed;
}
INLINE float log1p(float x) {
  const float series = x * fmaf(x, -0.5f, 1), closed = log2_of_normal(1 + x) * LN_2;
  return fabsf(x) < 0.007f ? series : closed;
}
INLINE float tanh(float x) {
  const float series = x * fmaf(x * x, -1 / 3.f, 1);
  const float closed = fmaf(-2, reciprocal_of_normal(1 + exp2_of_normal(x * (2 * LOG2_E))), 1);
  return fabsf(x) < 0.08f ? series : closed;
}
INLINE float erf(float x) {
  const float a = fabsf(x);  // The fit is of log2(1 - erf(a)), and falls without bound.
  const float closed = 1 - exp2_of_normal(a * polynomial(a, -1.62790821f, -0.918376454f,
      -0.148937065f, 0.0297973913f, -0.00299614323f));
  return a < 0.008f ? x * 1.12837917f : copysignf(closed, x);
}

INLINE float erfc(float x) {
  // A minimax fit of log2(erfc(|x|)), which falls without bound past the fitted range.
  const float a = fabsf(x);
  const float tail = exp2_of_normal(a * polynomial(a, -1.62647402f, -0.924358033f, -0.142152298f,
      0.0276696828f, -0.00339675893f, 0.000230403809f, -6.50771915e-06f));
  return x < 0 ? 2 - tail : tail;
}

INLINE float erf_gelu(float x) {
  // A minimax fit of log2(Phi(-a)), weighted by Gelu's condition number. At 14 the tail is zero.
  const float a = fminf(fabsf(x), 14);
  const float tail = exp2_of_normal(polynomial(a, -1, -1.14929225f, -0.464537076f, -0.0478361999f,
      0.00586085481f, -0.000390681318f, 1.0421794e-05f));
  return fmaf(-a, tail, maximum(x, 0.f));
}

}  // namespace quick
}  // namespace oprt
