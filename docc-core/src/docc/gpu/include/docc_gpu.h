/* What the kernels of every GPU target need, in the C++ that device compilers take.

   A target's own header comes first. It defines the fixed-width integers, DOCC_INLINE,
   DOCC_KERNEL(threads), DOCC_SHARED, the __builtin_ math that its compiler lacks, and:

     docc_thread(), docc_block()     this thread's number in its block, and the block's in the grid
     docc_barrier()                  waits for the block, and makes its writes visible within it
     docc_shuffle_word(word, mask)   the word of the lane whose number differs by `mask`
     docc_atomic_add(place, term), docc_compare_and_swap(place, expected, wanted)
     docc_abort()                    ends the kernel, so that the driver reports an error
     docc_<name>(sums, ...)          for each of its matrix instructions

   Hardware that `copies_ahead` into shared memory has these too:

     docc_copy_ahead(target, source, reads)   starts to copy 16 bytes, or to write zeros unless `reads`
     docc_group_copies()             ends a group of this thread's copies
     docc_await_copies(but)          waits for all of its groups, but for this many latest ones

   The header may define any of these as macros, for instructions that beat the plain C below:

     docc_widen_float16(x), docc_narrow_float16(x), docc_narrow_bfloat16(x)
     docc_fma_float16_pair(a, b, c), docc_fma_bfloat16_pair(a, b, c)   of two elements in each word
     docc_dot_int8(a, b, sum)        adds the four products of two words' signed bytes
     docc_dot_uint8(a, b, sum)       the same, where the bytes of `a` have no sign
     docc_quick_exp(x)               may lose a few bits, and give zero for a subnormal result
     docc_quick_max(a, b)            may drop a NaN */
#ifndef DOCC_GPU_H
#define DOCC_GPU_H

#define DOCC_ALIGNED __attribute__((aligned(16)))
#define DOCC_UNROLLED _Pragma("unroll")
#define DOCC_ROLLED _Pragma("unroll 1")
#define DOCC_HAS_FMA

template <class From, class To> DOCC_INLINE To docc_same_bits(From value) {
  union { From from; To to; } both;
  both.from = value;
  return both.to;
}
#define docc_bitcast(from, to, value) docc_same_bits<from, to>(value)

#include "docc_math.h"

#ifdef docc_widen_float16
#define docc_float16_to_float32 docc_widen_float16
#endif
#ifdef docc_narrow_float16
#define docc_float32_to_float16 docc_narrow_float16
#endif
#ifdef docc_narrow_bfloat16
#define docc_float32_to_bfloat16 docc_narrow_bfloat16
#endif
#ifndef docc_quick_exp
#define docc_quick_exp docc_exp_float32
#endif
#ifndef docc_quick_max
#define docc_quick_max docc_max_float32
#endif

/* Vectors are only loaded, stored and taken apart. They are aligned to their size. */

#ifdef __GNUC__
#define DOCC_VECTOR(name, T, lanes) \
  typedef T docc_##name##x##lanes __attribute__((vector_size(lanes * sizeof(T)), may_alias));
#define DOCC_LANE(vector, n) (vector)[n]
#else
#define DOCC_VECTOR(name, T, lanes) \
  struct alignas(lanes * sizeof(T)) docc_##name##x##lanes { T lane[lanes]; };
#define DOCC_LANE(vector, n) (vector).lane[n]
#endif

#define docc_zero(V) V{}

#define DOCC_PAIRS(name, T)                                                                     \
  DOCC_VECTOR(name, T, 2)                                                                       \
  DOCC_INLINE docc_##name##x2 docc_pack_##name(T a, T b) { return docc_##name##x2{a, b}; }      \
  template <class V> DOCC_INLINE T docc_lane_##name(V vector, int n) { return DOCC_LANE(vector, n); }
#define DOCC_QUADS(name, T)                                          \
  DOCC_PAIRS(name, T)                                                \
  DOCC_VECTOR(name, T, 4)                                            \
  DOCC_INLINE docc_##name##x4 docc_pack_##name(T a, T b, T c, T d) { \
    return docc_##name##x4{a, b, c, d};                              \
  }
DOCC_QUADS(float32, float)
DOCC_QUADS(int32, int32_t)
DOCC_QUADS(uint32, uint32_t)
DOCC_PAIRS(float64, double)
DOCC_PAIRS(int64, int64_t)
DOCC_PAIRS(uint64, uint64_t)

/* Half precision travels two to a register, as matrix instructions take it. */

typedef docc_uint32x2 docc_float16x4, docc_bfloat16x4;
typedef docc_uint32x4 docc_float16x8, docc_bfloat16x8;

DOCC_INLINE uint32_t docc_word_of(uint16_t low, uint16_t high) { return low | (uint32_t)high << 16; }
DOCC_INLINE docc_uint32x2 docc_pack_float16(uint16_t a, uint16_t b, uint16_t c, uint16_t d) {
  return docc_pack_uint32(docc_word_of(a, b), docc_word_of(c, d));
}
DOCC_INLINE docc_uint32x4 docc_pack_float16(uint16_t a, uint16_t b, uint16_t c, uint16_t d,
                                            uint16_t e, uint16_t f, uint16_t g, uint16_t h) {
  return docc_pack_uint32(docc_word_of(a, b), docc_word_of(c, d), docc_word_of(e, f), docc_word_of(g, h));
}
template <class V> DOCC_INLINE uint16_t docc_lane_float16(V vector, int n) {
  return DOCC_LANE(vector, n / 2) >> n % 2 * 16;
}
#define docc_pack_bfloat16 docc_pack_float16
#define docc_lane_bfloat16 docc_lane_float16

#define DOCC_HALF_OF(type, word, n) docc_##type##_to_float32((word) >> 16 * n)
#define DOCC_FMA_OF(type, a, b, c, n) \
  docc_float32_to_##type(docc_fma_float32(DOCC_HALF_OF(type, a, n), DOCC_HALF_OF(type, b, n), DOCC_HALF_OF(type, c, n)))
#ifndef docc_fma_float16_pair
#define docc_fma_float16_pair(...) docc_word_of(DOCC_FMA_OF(float16, __VA_ARGS__, 0), DOCC_FMA_OF(float16, __VA_ARGS__, 1))
#endif
#ifndef docc_fma_bfloat16_pair
#define docc_fma_bfloat16_pair(...) docc_word_of(DOCC_FMA_OF(bfloat16, __VA_ARGS__, 0), DOCC_FMA_OF(bfloat16, __VA_ARGS__, 1))
#endif

/* Arithmetic on whole vectors. A product adds -0, which leaves the sign of any zero as it is. */
#define DOCC_IN_PAIRS(name, type, ...)                                        \
  template <class V> DOCC_INLINE V docc_##name##_##type##s(V left, V right) { \
    for (int n = 0; n < sizeof(V) / 4; n++) {                                 \
      uint32_t a = DOCC_LANE(left, n), b = DOCC_LANE(right, n);               \
      DOCC_LANE(left, n) = docc_fma_##type##_pair(__VA_ARGS__);               \
    }                                                                         \
    return left;                                                              \
  }
#define DOCC_HALF_ARITHMETIC(type, ones)                \
  DOCC_IN_PAIRS(add, type, a, ones, b)                  \
  DOCC_IN_PAIRS(sub, type, b, ones | 0x80008000u, a)    \
  DOCC_IN_PAIRS(mul, type, a, b, 0x80008000u)
DOCC_HALF_ARITHMETIC(float16, 0x3c003c00u)
DOCC_HALF_ARITHMETIC(bfloat16, 0x3f803f80u)

/* Bytes travel four to a register. Their sums wrap. */

typedef docc_uint32x4 docc_int8x16, docc_uint8x16;

#ifndef docc_dot_int8
DOCC_INLINE int32_t docc_dot_int8(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
  return sum;
}
#endif
#ifndef docc_dot_uint8
/* Flipping the top bit takes 128 from each byte. */
DOCC_INLINE int32_t docc_dot_uint8(uint32_t a, uint32_t b, int32_t sum) {
  return (uint32_t)docc_dot_int8(a ^ 0x80808080u, b, sum) - docc_dot_int8(0x80808080u, b, 0);
}
#endif

template <class T> DOCC_INLINE T docc_shuffle(T value, int mask) {
  union { uint32_t words[2]; T value; } both = {{0, 0}};
  both.value = value;
  both.words[0] = docc_shuffle_word(both.words[0], mask);
  if (sizeof(T) > 4) both.words[1] = docc_shuffle_word(both.words[1], mask);
  return both.value;
}

/* `faults` is a docc_faults of docc_gpu_host.h, in host memory. */
DOCC_INLINE void docc_report(int32_t *faults, int32_t fault) {
  if (fault) {
    ((volatile int32_t *)faults)[0] = fault & 1 ? 1 : 2;
    if (faults[1]) docc_abort();
  }
}

#endif
