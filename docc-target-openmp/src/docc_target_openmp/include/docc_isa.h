/* The instructions that compilers do not choose by themselves. isa/dots.py says what they mean.
   Assembly spares the parsing of <immintrin.h>. */
#ifndef DOCC_ISA_H
#define DOCC_ISA_H

#include "docc_cpu.h"

#if defined __AVX512F__
#define DOCC_VECTOR_BYTES 64
#elif defined __AVX2__
#define DOCC_VECTOR_BYTES 32
#else
#define DOCC_VECTOR_BYTES 16
#endif

DOCC_VECTORS(int32, int32_t)
typedef int32_t docc_word __attribute__((aligned(1), may_alias));
typedef int32_t docc_words __attribute__((vector_size(DOCC_VECTOR_BYTES), aligned(1), may_alias));
typedef int16_t docc_shorts __attribute__((vector_size(DOCC_VECTOR_BYTES)));
typedef int8_t docc_bytes __attribute__((vector_size(DOCC_VECTOR_BYTES)));
typedef float docc_floats __attribute__((vector_size(DOCC_VECTOR_BYTES)));
typedef int8_t docc_half_line __attribute__((vector_size(DOCC_VECTOR_BYTES / 2), aligned(1), may_alias));

#define docc_line(address) (*(const docc_words *)(address))
#define docc_same_word(address) (*(const docc_word *)(address) - (docc_words){0})
#define docc_to_floats(words) __builtin_convertvector(words, docc_floats)

/* Bits 4n to 4n + 3 of each element, as a signed number of the element's size. */
#define docc_int16_nibbles(words, n) ((docc_words)((docc_shorts)(words) << (12 - 4 * (n)) >> 12))
#define docc_int8_nibbles(words, n) ((docc_words)((docc_bytes)(words) << (4 - 4 * (n)) >> 4))

/* GCC would widen each half of the vector by itself, and join the two. */
#if defined __AVX2__ && !defined __clang__
#undef DOCC_WIDEN
#define DOCC_WIDEN(lanes, x) ({ docc_uint32x##lanes wide; \
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x)); (docc_float32x##lanes)(wide << 16); })
#endif

/* Subnormal numbers count as zero. */
#define docc_paired_line docc_line
#define docc_paired(a, b, sums) \
  ({ __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); sums; })

#define docc_uint8_quads_line docc_line
#ifdef __AVX512VNNI__
#define docc_uint8_quads(a, b, sums) \
  ({ __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); sums; })
#else /* Without the prefix, assemblers choose the encoding of AVX-512. */
#define docc_uint8_quads(a, b, sums) \
  ({ __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b)); sums; })
#endif

#define docc_int8_quads_line docc_line
#define docc_int8_quads(a, b, sums) \
  ({ __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b)); sums; })

/* The addition is part of the assembly, or compilers would multiply early and run out of registers. */
#if defined __AVX512BW__ || (defined __AVX2__ && !defined __AVX512F__)
#define docc_int16_pairs_line(address) ({ docc_words wide; \
  __asm__("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const docc_half_line *)(address))); wide; })
#define docc_int16_pairs(a, b, sums) ({ docc_words products; \
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b)); \
  sums; })
#else
#define docc_int16_pairs_line(address) \
  ((docc_words)__builtin_convertvector(*(const docc_half_line *)(address), docc_shorts))
#if defined __x86_64__ && !defined __AVX512F__
#define docc_int16_pairs(a, b, sums) ({ docc_words products = a; \
  __asm__("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sums), "+x"(products) : "x"(b)); sums; })
#elif defined __aarch64__ /* Both factors came from int8, so their product fits in 16 bits. */
#define docc_int16_pairs(a, b, sums) ({ docc_words products; \
  __asm__("mul %1.8h, %2.8h, %3.8h\n\tsadalp %0.4s, %1.8h" : "+w"(sums), "=&w"(products) : "w"(a), "w"(b)); \
  sums; })
#else
#define docc_int16_pairs(a, b, sums) (sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16))
#endif
#endif

#endif
