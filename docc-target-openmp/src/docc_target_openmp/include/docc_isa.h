/* The instructions that compilers do not choose by themselves. isa/microkernel.py uses them. */
#ifndef DOCC_ISA_H
#define DOCC_ISA_H

#include "docc_cpu.h"

/* Each lane of `sum` gains a[0] * b[0] + a[1] * b[1], for the pairs of bfloat16 in that lane of `a`
   and `b`. Subnormal numbers count as zero. Assembly spares the parsing of <immintrin.h>. */
#ifdef __AVX512BF16__
typedef uint32_t docc_pair __attribute__((aligned(1), may_alias));
#define docc_pairs(address) (*(const docc_uint32x16 *)(address))
#define docc_same_pair(address) (*(const docc_pair *)(address) - (docc_uint32x16){0})
#define docc_dot_pairs(a, b, sum) \
  ({ __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); sum; })
#endif

#endif
