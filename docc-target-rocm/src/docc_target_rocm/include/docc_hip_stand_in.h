/* For tests: Clang's builtins for AMD GPUs, for a compiler that builds for the CPU. */
#include "docc_emulator.h"

#define __builtin_amdgcn_workitem_id_x docc_emulated_thread
#define __builtin_amdgcn_workgroup_id_x docc_emulated_block
#define __builtin_amdgcn_s_barrier docc_emulated_barrier
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_trap docc_emulated_abort
#define __builtin_amdgcn_ds_bpermute(bytes, word) docc_emulated_read_lane(word, (bytes) / 4)

static inline float docc_emulated_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
#define __builtin_amdgcn_exp2f docc_emulated_exp2

/* `base`, plus the bits of one half of a mask that belong to lower lanes. */
static inline unsigned docc_count_below(unsigned long long mask, unsigned base) {
  return base + __builtin_popcountll(mask & ((1ull << docc_emulated_thread() % DOCC_WARP) - 1));
}
#define __builtin_amdgcn_mbcnt_lo(mask, base) docc_count_below(mask, base)
#define __builtin_amdgcn_mbcnt_hi(mask, base) docc_count_below((unsigned long long)(mask) << 32, base)

/* Threads take turns only where they wait, so every update is atomic. */
#define __hip_atomic_fetch_add(place, term, ...) (*(place) += (term))
#define __hip_atomic_compare_exchange_strong(place, expected, wanted, ...) \
  (*(place) == *(expected) ? *(place) = (wanted) : *(expected) = *(place))

template <class T> static inline __attribute__((always_inline)) docc_emulated_words docc_registers(T operand) {
  docc_emulated_words words = {};
  __builtin_memcpy(&words, &operand, sizeof operand);
  return words;
}

#define DOCC_DECLARE(name) \
  DOCC_EMULATED docc_emulated_sums docc_emulated_##name(docc_emulated_sums, docc_emulated_words, docc_emulated_words);
DOCC_DECLARE(mfma_16x16x4_f32)
DOCC_DECLARE(mfma_16x16x16_f16)
DOCC_DECLARE(mfma_16x16x16_bf16)

#define DOCC_ISSUE(name, a, b, c, ...) docc_emulated_##name(c, docc_registers(a), docc_registers(b))
#define __builtin_amdgcn_mfma_f32_16x16x4f32(...) DOCC_ISSUE(mfma_16x16x4_f32, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) DOCC_ISSUE(mfma_16x16x16_f16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) DOCC_ISSUE(mfma_16x16x16_bf16, __VA_ARGS__)
