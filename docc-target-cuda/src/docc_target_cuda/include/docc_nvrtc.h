/* What GCC and Clang provide, and NVRTC does not. It has the functions under their usual names. */
#ifndef DOCC_NVRTC_H
#define DOCC_NVRTC_H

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

#define __builtin_inff() __int_as_float(0x7f800000)
#define __builtin_nanf(payload) __int_as_float(0x7fc00000)
#define __builtin_floor floor
#define __builtin_floorf floorf
#define __builtin_ceil ceil
#define __builtin_ceilf ceilf
#define __builtin_trunc trunc
#define __builtin_truncf truncf
#define __builtin_rint rint
#define __builtin_rintf rintf
#define __builtin_sqrt sqrt
#define __builtin_sqrtf sqrtf
#define __builtin_exp exp
#define __builtin_exp2 exp2
#define __builtin_exp2f exp2f
#define __builtin_expm1 expm1
#define __builtin_expm1f expm1f
#define __builtin_log log
#define __builtin_log2 log2
#define __builtin_log2f log2f
#define __builtin_log10 log10
#define __builtin_log10f log10f
#define __builtin_log1p log1p
#define __builtin_log1pf log1pf
#define __builtin_sin sin
#define __builtin_sinf sinf
#define __builtin_cos cos
#define __builtin_cosf cosf
#define __builtin_tan tan
#define __builtin_tanf tanf
#define __builtin_sinh sinh
#define __builtin_sinhf sinhf
#define __builtin_cosh cosh
#define __builtin_coshf coshf
#define __builtin_tanh tanh
#define __builtin_asin asin
#define __builtin_asinf asinf
#define __builtin_acos acos
#define __builtin_acosf acosf
#define __builtin_atan atan
#define __builtin_atanf atanf
#define __builtin_asinh asinh
#define __builtin_asinhf asinhf
#define __builtin_acosh acosh
#define __builtin_acoshf acoshf
#define __builtin_atanh atanh
#define __builtin_atanhf atanhf
#define __builtin_erf erf
#define __builtin_erfc erfc
#define __builtin_erfcf erfcf
#define __builtin_lgamma lgamma
#define __builtin_lgammaf lgammaf
#define __builtin_copysign copysign
#define __builtin_copysignf copysignf
#define __builtin_fmod fmod
#define __builtin_fmodf fmodf
#define __builtin_pow pow
#define __builtin_powf powf
#define __builtin_hypot hypot
#define __builtin_hypotf hypotf
#define __builtin_atan2 atan2
#define __builtin_atan2f atan2f
#define __builtin_nextafter nextafter
#define __builtin_nextafterf nextafterf
#define __builtin_fabs fabs
#define __builtin_fabsf fabsf
#define __builtin_fma fma
#define __builtin_fmaf fmaf

/* Inline PTX is the one thing that another compiler cannot be taught with macros. */

/* To nearest. The form that breaks ties to even is one machine instruction instead of four. */
static __device__ __forceinline__ uint32_t ptx_cvt_tf32_f32(float x) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

#define DOCC_UNARY_PTX(name, To, to, From, from, instruction) \
  static __device__ __forceinline__ To name(From x) {         \
    To y;                                                     \
    asm(instruction " %0, %1;" : to(y) : from(x));            \
    return y;                                                 \
  }
DOCC_UNARY_PTX(ptx_cvt_f32_f16, float, "=f", uint16_t, "h", "cvt.f32.f16")
DOCC_UNARY_PTX(ptx_cvt_f16_f32, uint16_t, "=h", float, "f", "cvt.rn.f16.f32")
DOCC_UNARY_PTX(ptx_cvt_bf16_f32, uint16_t, "=h", float, "f", "cvt.rn.bf16.f32")
DOCC_UNARY_PTX(ptx_ex2_approx, float, "=f", float, "f", "ex2.approx.ftz.f32")

#define DOCC_FMA_PTX(type)                                                                        \
  static __device__ __forceinline__ uint32_t ptx_fma_##type(uint32_t a, uint32_t b, uint32_t c) { \
    asm("fma.rn." #type " %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));                   \
    return c;                                                                                     \
  }
DOCC_FMA_PTX(f16x2)
DOCC_FMA_PTX(bf16x2)

#define DOCC_DP4A(type)                                                                              \
  static __device__ __forceinline__ int32_t ptx_dp4a_##type##_s32(uint32_t a, uint32_t b, int32_t c) { \
    asm("dp4a." #type ".s32 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));                    \
    return c;                                                                                        \
  }
DOCC_DP4A(s32)
DOCC_DP4A(u32)

/* Past the first level of cache: the block reads these bytes only once. */
static __device__ __forceinline__ void ptx_cp_async_16(void *target, const void *source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"((uint32_t)__cvta_generic_to_shared(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes)
               : "memory");
}

static __device__ __forceinline__ void ptx_cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int pending> static __device__ __forceinline__ void ptx_cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}

#define DOCC_LDMATRIX(name, qualifier)                                                           \
  static __device__ __forceinline__ void name(uint32_t *r, const void *row) {                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" qualifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                \
                 : "r"((uint32_t)__cvta_generic_to_shared(row))                                  \
                 : "memory");                                                                    \
  }
DOCC_LDMATRIX(ptx_ldmatrix_x4, "")
DOCC_LDMATRIX(ptx_ldmatrix_x4_trans, ".trans")

#define DOCC_MMA(name, instruction)                                                          \
  static __device__ __forceinline__ void name(float *c, const uint32_t *a, const uint32_t *b) { \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));        \
  }
DOCC_MMA(ptx_mma_m16n8k8_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
DOCC_MMA(ptx_mma_m16n8k16_f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
DOCC_MMA(ptx_mma_m16n8k16_bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")

#endif
