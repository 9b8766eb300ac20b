/* What the `C` dialect of codegen/printer.py needs from Clang or GCC. */
#ifndef DOCC_CPU_H
#define DOCC_CPU_H

#include "docc_math.h"

#define DOCC_ALIGNED __attribute__((aligned(64)))

/* A routine is shared by many kernels, and may fuse the multiplications of its vectors. */
#ifdef __clang__
#define DOCC_SIMD _Pragma("clang loop vectorize(assume_safety) interleave(disable) unroll(disable)")
#define DOCC_PAIRED _Pragma("clang loop vectorize(assume_safety) interleave_count(2) unroll(disable)")
#define DOCC_ROLLED _Pragma("clang loop vectorize(disable) unroll(disable)")
#define DOCC_UNROLLED _Pragma("clang loop unroll(full)")
#define DOCC_ROUTINE __attribute__((noinline))
#define docc_fma_vector(a, b, c) ({ _Pragma("clang fp contract(fast)") (a) * (b) + (c); })
#define docc_shuffle(x, ...) __builtin_shufflevector(x, x, __VA_ARGS__)
#else
#define DOCC_SIMD _Pragma("GCC ivdep")
#define DOCC_PAIRED DOCC_SIMD
#define DOCC_ROLLED _Pragma("GCC unroll 1")
#define DOCC_UNROLLED _Pragma("GCC unroll 64")
#define DOCC_ROUTINE __attribute__((noinline, optimize("fp-contract=fast")))
#define docc_fma_vector(a, b, c) ((a) * (b) + (c))
#define docc_shuffle(x, ...) \
  __builtin_shuffle(x, __builtin_convertvector((__typeof__(x)){__VA_ARGS__}, __typeof__((x) < (x))))
#endif

#define DOCC_VECTOR(name, T, lanes) \
  typedef T docc_##name##x##lanes __attribute__((vector_size(lanes * sizeof(T)), aligned(1), may_alias));
#define DOCC_VECTORS(name, T) \
  DOCC_VECTOR(name, T, 2) DOCC_VECTOR(name, T, 4) DOCC_VECTOR(name, T, 8) DOCC_VECTOR(name, T, 16)
DOCC_VECTORS(float32, float)
DOCC_VECTORS(float64, double)
DOCC_VECTORS(bfloat16, uint16_t)
DOCC_VECTORS(uint32, uint32_t)

/* Subtracting zero keeps every value, -0.0 included. */
#define docc_splat(V, x) ((x) - (V){0})
#define docc_zero(V) (V){0}

#define DOCC_WIDEN(lanes, x) \
  ((docc_float32x##lanes)(__builtin_convertvector(x, docc_uint32x##lanes) << 16))
#define docc_bfloat16x4_to_float32x4(x) DOCC_WIDEN(4, x)
#define docc_bfloat16x8_to_float32x8(x) DOCC_WIDEN(8, x)
#define docc_bfloat16x16_to_float32x16(x) DOCC_WIDEN(16, x)

#define docc_address(pointer) ((int64_t)(pointer))

/* Into the second-level cache, which leaves the first to the data in use. */
#define docc_prefetch(address, bytes) __builtin_prefetch((const char *)(address) + (bytes), 0, 2)

#endif
