/* The primitives of sdfg/primitives.py that C has no operator for.

   Nothing here branches or includes <math.h>, so that loops vectorise and compile quickly. It
   needs -fwrapv, -fno-math-errno and -ffp-contract=off. A device compiler defines DOCC_INLINE. */
#ifndef DOCC_MATH_H
#define DOCC_MATH_H

#ifndef DOCC_INLINE
#include <stdbool.h>
#include <stdint.h>
#define DOCC_INLINE static inline __attribute__((always_inline))
#endif

#define DOCC_INFINITY __builtin_inff()
#define DOCC_NAN __builtin_nanf("")
#ifndef docc_bitcast /* C++ needs another way. */
#define docc_bitcast(from, to, value) (((union { from a; to b; }){value}).b)
#endif

/* Half precision is held as its bits. */
typedef uint16_t docc_float16, docc_bfloat16;

DOCC_INLINE uint32_t docc_bits(float x) { return docc_bitcast(float, uint32_t, x); }
DOCC_INLINE float docc_from_bits(uint32_t x) { return docc_bitcast(uint32_t, float, x); }

/* Integers */

#define DOCC_ORDERED(name, T)                                      \
  DOCC_INLINE T docc_max_##name(T a, T b) { return a < b ? b : a; } \
  DOCC_INLINE T docc_min_##name(T a, T b) { return b < a ? b : a; }

/* Dividing the lowest value by -1 traps on x86, so that divisor is taken apart. */
#define DOCC_INTEGER(name, T, is_signed)                                                      \
  DOCC_ORDERED(name, T)                                                                       \
  DOCC_INLINE bool docc_negative_##name(T a) { return is_signed && a <= 0 && a != 0; }        \
  DOCC_INLINE T docc_abs_##name(T a) { return docc_negative_##name(a) ? -a : a; }             \
  DOCC_INLINE T docc_trunc_div_##name(T a, T b) { return is_signed && b == (T)-1 ? -a : a / b; } \
  DOCC_INLINE T docc_trunc_mod_##name(T a, T b) { return is_signed && b == (T)-1 ? 0 : a % b; }  \
  DOCC_INLINE bool docc_rounded_up_##name(T a, T b) {                                         \
    return docc_trunc_mod_##name(a, b) && docc_negative_##name(a ^ b);                        \
  }                                                                                           \
  DOCC_INLINE T docc_floor_div_##name(T a, T b) {                                             \
    return docc_trunc_div_##name(a, b) - docc_rounded_up_##name(a, b);                        \
  }                                                                                           \
  DOCC_INLINE T docc_floor_mod_##name(T a, T b) {                                             \
    return docc_trunc_mod_##name(a, b) + (docc_rounded_up_##name(a, b) ? b : 0);              \
  }                                                                                           \
  DOCC_INLINE T docc_shl_##name(T a, T b) {                                                   \
    return (uint64_t)b < 8 * sizeof(T) ? (T)((uint64_t)a << b) : 0;                           \
  }                                                                                           \
  DOCC_INLINE T docc_shr_##name(T a, T b) {                                                   \
    return (uint64_t)b < 8 * sizeof(T) ? a >> b : -(T)docc_negative_##name(a);                \
  }                                                                                           \
  DOCC_INLINE T docc_ipow_##name(T base, T exponent) {                                        \
    if (docc_negative_##name(exponent))                                                       \
      return base == 1 || base == (T)-1 ? (exponent & 1 ? base : 1) : 0;                      \
    T power = 1;                                                                              \
    for (; exponent; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;          \
    return power;                                                                             \
  }                                                                                           \
  DOCC_INLINE T docc_float32_to_##name(float x) { return DOCC_TRUNCATE(T, is_signed, x); }    \
  DOCC_INLINE T docc_float64_to_##name(double x) { return DOCC_TRUNCATE(T, is_signed, x); }

/* C leaves a value that does not fit undefined. See `convert` in primitives.py. */
#define DOCC_TRUNCATE(T, is_signed, x)                                                \
  (is_signed && sizeof(T) <= 4 ? (T)(x > -0x1p31f && x < 0x1p31f ? (int32_t)x : INT32_MIN) \
                               : (T)(x > -0x1p63f && x < 0x1p63f ? (int64_t)x : INT64_MIN))

DOCC_ORDERED(bool, bool)
DOCC_INTEGER(int8, int8_t, true)
DOCC_INTEGER(int16, int16_t, true)
DOCC_INTEGER(int32, int32_t, true)
DOCC_INTEGER(int64, int64_t, true)
DOCC_INTEGER(uint8, uint8_t, false)
DOCC_INTEGER(uint16, uint16_t, false)
DOCC_INTEGER(uint32, uint32_t, false)
DOCC_INTEGER(uint64, uint64_t, false)

/* Faults. A kernel has a variable `fault`, and goes on with a harmless value once it is set. */

#define docc_checked(index, extent) \
  ((uint64_t)(index) < (uint64_t)(extent) ? (index) : (fault |= 1, 0))
#define docc_divisor(value) ((value) ? (value) : (fault |= 2, 1))

/* Half precision. Both directions are exact or round to nearest even, and keep NaN. */

DOCC_INLINE float docc_bfloat16_to_float32(docc_bfloat16 x) { return docc_from_bits((uint32_t)x << 16); }

DOCC_INLINE docc_bfloat16 docc_float32_to_bfloat16(float x) {
  uint32_t bits = docc_bits(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DOCC_INLINE float docc_float16_to_float32(docc_float16 x) {
  uint32_t magnitude = x & 0x7fff, rebias = (magnitude >= 0x7c00 ? 255 - 31 : 127 - 15) << 23;
  uint32_t subnormal = docc_bits((float)(int32_t)magnitude * 0x1p-24f);
  uint32_t bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
  return docc_from_bits(bits | (uint32_t)(x & 0x8000) << 16);
}

DOCC_INLINE docc_float16 docc_float32_to_float16(float x) {
  float size = __builtin_fabsf(x);
  uint32_t bits = docc_bits(size);
  uint32_t normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  /* The last bit of 0.5 is worth 2^-24, so the addition does the rounding. */
  uint32_t subnormal = docc_bits(size + 0.5f) - docc_bits(0.5f);
  uint32_t finite = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : 0x7c00;
  return (x != x ? 0x7e00 : finite) | (docc_bits(x) >> 16 & 0x8000);
}

/* Floats. What is not written out below comes from the C library. */

#define DOCC_FLOAT(name, T)                                                                \
  DOCC_INLINE T docc_max_##name(T a, T b) { T c = a < b ? b : a; return b != b ? b : c; }  \
  DOCC_INLINE T docc_min_##name(T a, T b) { T c = b < a ? b : a; return b != b ? b : c; }
DOCC_FLOAT(float32, float)
DOCC_FLOAT(float64, double)

#if defined __FMA__ || defined DOCC_HAS_FMA || !defined __x86_64__
#define docc_fma_float32 __builtin_fmaf
#define docc_fma_float64 __builtin_fma
#else
#define docc_fma_float32(a, b, c) ((a) * (b) + (c))
#define docc_fma_float64(a, b, c) ((a) * (b) + (c))
#endif

#define DOCC_DOUBLE(name) \
  DOCC_INLINE double docc_##name##_float64(double x) { return __builtin_##name(x); }
#define DOCC_UNARY(name) \
  DOCC_DOUBLE(name)      \
  DOCC_INLINE float docc_##name##_float32(float x) { return __builtin_##name##f(x); }
#define DOCC_BINARY(name)                                                                        \
  DOCC_INLINE double docc_##name##_float64(double x, double y) { return __builtin_##name(x, y); } \
  DOCC_INLINE float docc_##name##_float32(float x, float y) { return __builtin_##name##f(x, y); }

#define docc_abs_float32 __builtin_fabsf
#define docc_abs_float64 __builtin_fabs
DOCC_UNARY(floor) DOCC_UNARY(ceil) DOCC_UNARY(trunc) DOCC_UNARY(rint) DOCC_UNARY(sqrt)
DOCC_UNARY(exp2) DOCC_UNARY(expm1) DOCC_UNARY(log2) DOCC_UNARY(log10) DOCC_UNARY(log1p)
DOCC_UNARY(sin) DOCC_UNARY(cos) DOCC_UNARY(tan) DOCC_UNARY(sinh) DOCC_UNARY(cosh)
DOCC_UNARY(asin) DOCC_UNARY(acos) DOCC_UNARY(atan) DOCC_UNARY(asinh) DOCC_UNARY(acosh)
DOCC_UNARY(atanh) DOCC_UNARY(erfc) DOCC_UNARY(lgamma)
DOCC_BINARY(copysign) DOCC_BINARY(fmod) DOCC_BINARY(pow) DOCC_BINARY(hypot) DOCC_BINARY(atan2)
DOCC_BINARY(nextafter)
DOCC_DOUBLE(exp) DOCC_DOUBLE(log) DOCC_DOUBLE(tanh) DOCC_DOUBLE(erf)

#include "docc_polynomials.h"

#endif
