/* What docc_gpu.h asks of a target, from Clang's builtins for AMD GPUs. */
#ifndef DOCC_HIP_H
#define DOCC_HIP_H

typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
#define INT32_MIN (-__INT32_MAX__ - 1)
#define INT64_MIN (-__INT64_MAX__ - 1)

#ifdef __HIP__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#endif

#define DOCC_INLINE static __device__ inline __attribute__((always_inline))
#define DOCC_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define DOCC_SHARED __shared__

#define docc_thread() __builtin_amdgcn_workitem_id_x()
#define docc_block() __builtin_amdgcn_workgroup_id_x()

DOCC_INLINE void docc_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/* The two counts give the lane's number in waves of either width. The permutation takes bytes. */
DOCC_INLINE uint32_t docc_shuffle_word(uint32_t word, int mask) {
  int lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
  return __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, word);
}

DOCC_INLINE void docc_abort() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  __builtin_trap();
}

template <class T> DOCC_INLINE void docc_atomic_add(T *place, T term) {
  __hip_atomic_fetch_add(place, term, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T> DOCC_INLINE T docc_compare_and_swap(T *place, T expected, T wanted) {
  __hip_atomic_compare_exchange_strong(place, &expected, wanted, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

#define docc_widen_float16(x) (float)__builtin_bit_cast(_Float16, (uint16_t)(x))
#define docc_narrow_float16(x) __builtin_bit_cast(uint16_t, (_Float16)(float)(x))
#define docc_quick_exp(x) __builtin_amdgcn_exp2f((x) * 1.44269504f)
#define docc_quick_max __builtin_fmaxf

/* The flags tell which operands have signs, and last that the sum does not saturate. */
#if defined __GFX11__ || defined __GFX12__
#define docc_dot_int8(a, b, sum) __builtin_amdgcn_sudot4(true, a, true, b, sum, false)
#define docc_dot_uint8(a, b, sum) __builtin_amdgcn_sudot4(false, a, true, b, sum, false)
#elif defined __gfx906__ || defined __gfx908__ || defined __gfx90a__ || defined __gfx942__ || \
    defined __gfx950__ || defined __gfx1030__
#define docc_dot_int8(a, b, sum) __builtin_amdgcn_sdot4(a, b, sum, false)
#endif

/* Only instructions that are used need exist on the architecture. */

typedef float docc_sums __attribute__((vector_size(16)));
typedef uint32_t docc_two_words __attribute__((vector_size(8)));
typedef _Float16 docc_four_halves __attribute__((vector_size(8)));
typedef short docc_four_shorts __attribute__((vector_size(8)));

/* hardware.py says why the operands change places. */
#define DOCC_MFMA(instruction, sums, a, b)                                                    \
  docc_sums c = {sums[0], sums[1], sums[2], sums[3]};                                         \
  c = instruction(b, a, c, 0, 0, 0);                                                          \
  sums[0] = c[0], sums[1] = c[1], sums[2] = c[2], sums[3] = c[3];

DOCC_INLINE void docc_mfma_f32(float *sums, float a, float b) {
  DOCC_MFMA(__builtin_amdgcn_mfma_f32_16x16x4f32, sums, a, b)
}

DOCC_INLINE void docc_mfma_f16(float *sums, uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  docc_two_words a = {a0, a1}, b = {b0, b1};
  DOCC_MFMA(__builtin_amdgcn_mfma_f32_16x16x16f16, sums, (docc_four_halves)a, (docc_four_halves)b)
}

DOCC_INLINE void docc_mfma_bf16(float *sums, uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  docc_two_words a = {a0, a1}, b = {b0, b1};
  DOCC_MFMA(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, sums, (docc_four_shorts)a, (docc_four_shorts)b)
}

#include "docc_libm.h"

#endif
