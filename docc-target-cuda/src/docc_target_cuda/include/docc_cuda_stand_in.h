/* For tests: what NVRTC and docc_nvrtc.h give device code, for a compiler that builds for the CPU. */
#include "docc_emulator.h"

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
#define INT32_MIN (-2147483647 - 1)
#define INT64_MIN (-9223372036854775807ll - 1)

#define __CUDA_ARCH__ 900
#define __forceinline__ inline __attribute__((always_inline))

struct uint3 { unsigned x; };
#define threadIdx uint3{docc_emulated_thread()}
#define blockIdx uint3{docc_emulated_block()}
#define __syncthreads docc_emulated_barrier
#define __threadfence_system()
#define assert(condition) ((condition) ? (void)0 : docc_emulated_abort())
#define __float_as_uint(x) __builtin_bit_cast(uint32_t, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)

static inline uint32_t __shfl_xor_sync(uint32_t members, uint32_t word, int mask) {
  assert(members == 0xffffffff);
  return docc_emulated_read_lane(word, (docc_emulated_thread() % 32) ^ mask);
}

/* Threads take turns only where they wait, so every update is atomic. */
template <class T> static inline void atomicAdd(T *place, T term) { *place += term; }
template <class T> static inline T atomicCAS(T *place, T expected, T wanted) {
  T found = *place;
  if (found == expected) *place = wanted;
  return found;
}

/* To nearest, with ties away from zero. */
static inline uint32_t ptx_cvt_tf32_f32(float x) {
  return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & ~0x1fffu;
}

/* Conversions round to nearest even. Those of float16 are the host compiler's own. */

static inline float ptx_cvt_f32_f16(uint16_t x) { return __builtin_bit_cast(_Float16, x); }
static inline uint16_t ptx_cvt_f16_f32(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
static inline float ptx_cvt_f32_bf16(uint16_t x) { return __uint_as_float((uint32_t)x << 16); }
static inline uint16_t ptx_cvt_bf16_f32(float x) {
  uint32_t kept = __float_as_uint(x) >> 16, lost = __float_as_uint(x) & 0xffff;
  return x != x ? 0x7fff : kept + (lost > 0x8000 || (lost == 0x8000 && kept % 2));
}

#define DOCC_FMA_PTX(type)                                                                       \
  static inline uint32_t ptx_fma_##type##x2(uint32_t a, uint32_t b, uint32_t c) {                \
    uint32_t d = 0;                                                                              \
    for (int shift = 0; shift < 32; shift += 16) {                                               \
      double product = (double)ptx_cvt_f32_##type(a >> shift) * ptx_cvt_f32_##type(b >> shift);  \
      d |= (uint32_t)ptx_cvt_##type##_f32(product + ptx_cvt_f32_##type(c >> shift)) << shift;    \
    }                                                                                            \
    return d;                                                                                    \
  }
DOCC_FMA_PTX(f16)
DOCC_FMA_PTX(bf16)

template <class Byte> static inline int32_t ptx_dp4a(uint32_t a, uint32_t b, int32_t c) {
  for (int i = 0; i < 4; i++) c += (Byte)(a >> 8 * i) * (int8_t)(b >> 8 * i);
  return c;
}
#define ptx_dp4a_s32_s32 ptx_dp4a<int8_t>
#define ptx_dp4a_u32_s32 ptx_dp4a<uint8_t>

static inline float ptx_ex2_approx(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
#define fmaxf __builtin_fmaxf

DOCC_EMULATED void ptx_cp_async_16(void *target, const void *source, int bytes);
DOCC_EMULATED void ptx_cp_async_commit_group(void);
DOCC_EMULATED void docc_emulated_wait_group(int pending);
template <int pending> static inline void ptx_cp_async_wait_group() { docc_emulated_wait_group(pending); }

DOCC_EMULATED docc_emulated_words docc_emulated_ldmatrix_x4(const void *row, bool is_transposed);
static __forceinline__ void ptx_ldmatrix_x4(uint32_t *r, const void *row, bool is_transposed = false) {
  docc_emulated_words words = docc_emulated_ldmatrix_x4(row, is_transposed);
  r[0] = words[0], r[1] = words[1], r[2] = words[2], r[3] = words[3];
}
#define ptx_ldmatrix_x4_trans(r, row) ptx_ldmatrix_x4(r, row, true)

#define DOCC_MMA(name)                                                                             \
  DOCC_EMULATED docc_emulated_sums docc_emulated_##name(docc_emulated_sums, docc_emulated_words,   \
                                                        docc_emulated_words);                      \
  static __forceinline__ void ptx_mma_##name(float *c, const uint32_t *a, const uint32_t *b) {     \
    docc_emulated_sums d = docc_emulated_##name(docc_emulated_sums{c[0], c[1], c[2], c[3]},        \
                                                docc_emulated_words{a[0], a[1], a[2], a[3]},       \
                                                docc_emulated_words{b[0], b[1]});                  \
    c[0] = d[0], c[1] = d[1], c[2] = d[2], c[3] = d[3];                                            \
  }
DOCC_MMA(m16n8k8_tf32)
DOCC_MMA(m16n8k16_f16)
DOCC_MMA(m16n8k16_bf16)
