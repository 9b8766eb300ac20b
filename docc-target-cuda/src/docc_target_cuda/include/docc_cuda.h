/* What docc_gpu.h asks of a target, in CUDA C++. */
#ifndef DOCC_CUDA_H
#define DOCC_CUDA_H

#ifdef __CUDACC_RTC__
#include "docc_nvrtc.h"
#endif

#define DOCC_INLINE static __device__ __forceinline__
/* Without the second bound, ptxas spills a few registers to fit one more block on a processor. */
#define DOCC_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
#define DOCC_SHARED __shared__

#define docc_thread() threadIdx.x
#define docc_block() blockIdx.x
#define docc_barrier() __syncthreads()
#define docc_shuffle_word(word, mask) __shfl_xor_sync(0xffffffffu, word, mask)

/* As PyTorch's own kernels do. The fence lets the host see which fault it was. */
DOCC_INLINE void docc_abort() {
  __threadfence_system();
  assert(!"docc: index out of range, or integer division by zero");
}

template <class T> DOCC_INLINE void docc_atomic_add(T *place, T term) { atomicAdd(place, term); }
DOCC_INLINE void docc_atomic_add(int64_t *place, int64_t term) { atomicAdd((uint64_t *)place, (uint64_t)term); }
#define docc_compare_and_swap atomicCAS

DOCC_INLINE float docc_round_to_tf32_float32(float x) { return __uint_as_float(ptx_cvt_tf32_f32(x)); }

#define docc_widen_float16 ptx_cvt_f32_f16
#define docc_narrow_float16 ptx_cvt_f16_f32
#define docc_fma_float16_pair ptx_fma_f16x2
#if __CUDA_ARCH__ >= 800
#define docc_narrow_bfloat16 ptx_cvt_bf16_f32
#define docc_fma_bfloat16_pair ptx_fma_bf16x2
#endif
#if __CUDA_ARCH__ >= 610
#define docc_dot_int8 ptx_dp4a_s32_s32
#define docc_dot_uint8 ptx_dp4a_u32_s32
#endif
#define docc_quick_exp(x) ptx_ex2_approx((x) * 1.44269504f)
#define docc_quick_max fmaxf

#define docc_copy_ahead(target, source, reads) ptx_cp_async_16(target, source, (reads) ? 16 : 0)
#define docc_group_copies ptx_cp_async_commit_group
#define docc_await_copies(but) ptx_cp_async_wait_group<but>()

#define docc_load_turned_fragments ptx_ldmatrix_x4_trans
DOCC_INLINE void docc_load_fragments(uint32_t *registers, const void *chunk) { ptx_ldmatrix_x4(registers, chunk); }
DOCC_INLINE void docc_load_fragments(float *registers, const void *chunk) {
  uint32_t words[4];
  ptx_ldmatrix_x4(words, chunk);
  for (int n = 0; n < 4; n++) registers[n] = __uint_as_float(words[n]);
}

#define DOCC_MATRIX_INSTRUCTION(name, T, bits, instruction)                          \
  DOCC_INLINE void docc_##name(float *sums, T a0, T a1, T a2, T a3, T b0, T b1) {    \
    uint32_t a[] = {bits(a0), bits(a1), bits(a2), bits(a3)}, b[] = {bits(b0), bits(b1)}; \
    instruction(sums, a, b);                                                         \
  }
DOCC_MATRIX_INSTRUCTION(mma_tf32, float, __float_as_uint, ptx_mma_m16n8k8_tf32)
DOCC_MATRIX_INSTRUCTION(mma_f16, uint32_t, uint32_t, ptx_mma_m16n8k16_f16)
DOCC_MATRIX_INSTRUCTION(mma_bf16, uint32_t, uint32_t, ptx_mma_m16n8k16_bf16)

#endif
