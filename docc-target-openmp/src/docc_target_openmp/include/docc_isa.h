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
typedef float docc_floats __attribute__((vector_size(DOCC_VECTOR_BYTES)));
typedef int8_t docc_half_line __attribute__((vector_size(DOCC_VECTOR_BYTES / 2), aligned(1), may_alias));

#define docc_line(address) (*(const docc_words *)(address))
#define docc_same_word(address) (*(const docc_word *)(address) - (docc_words){0})
#define docc_to_floats(words) __builtin_convertvector(words, docc_floats)

#define docc_bits_of(words, shift, mask) ((words) >> (shift) & (mask))

/* GCC would widen each half of the vector by itself, and join the two. */
#if defined __AVX2__ && !defined __clang__
#undef DOCC_WIDEN
#define DOCC_WIDEN(lanes, x) ({ docc_uint32x##lanes wide; \
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x)); (docc_float32x##lanes)(wide << 16); })
#endif

/* The two vectors of a woven line: each bfloat16 gets zeros as its low half. */
#define DOCC_UNWEAVE(instruction, address) ({ docc_floats wide; \
  __asm__(instruction " %2, %1, %0" : "=x"(wide) : "x"((docc_floats){0}), "m"(docc_line(address))); wide; })
#define docc_woven_0(address) DOCC_UNWEAVE("vpunpcklwd", address)
#define docc_woven_1(address) DOCC_UNWEAVE("vpunpckhwd", address)

/* Subnormal numbers count as zero. */
#define docc_paired_line docc_line
#define docc_paired(a, b, sums) \
  ({ __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); sums; })

#define docc_uint8_quads_line docc_line
#ifdef __AVX512VNNI__
#define docc_uint8_quads(a, b, sums) \
  ({ __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); sums; })
#elif defined __AVXVNNI__ /* Without the prefix, assemblers choose the encoding of AVX-512. */
#define docc_uint8_quads(a, b, sums) \
  ({ __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b)); sums; })
#else /* Its meaning, with which any CPU can test the kernels. */
#define docc_uint8_quads(a, b, sums) ({ \
  for (int bit = 0; bit < 32; bit += 8) sums += ((a) >> bit & 255) * ((b) << (24 - bit) >> 24); \
  sums; })
#endif

#define docc_uint8_octets_line docc_line
#define docc_uint8_octets(a, b, next_a, next_b, sums) ({ docc_words low, high; \
  __asm__("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\t" \
          "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0" \
          : "+v"(sums), "=&v"(low), "=&v"(high) \
          : "v"(a), "v"(b), "v"(next_a), "v"(next_b), "m"(*(const docc_words *)docc_ones)); \
  sums; })
static const DOCC_ALIGNED int16_t docc_ones[32] = {[0 ... 31] = 1};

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
#elif defined __aarch64__ /* Both factors came from bytes, so their product fits in 16 bits. */
#define docc_int16_pairs(a, b, sums) ({ docc_words products; \
  __asm__("mul %1.8h, %2.8h, %3.8h\n\tsadalp %0.4s, %1.8h" : "+w"(sums), "=&w"(products) : "w"(a), "w"(b)); \
  sums; })
#else
#define docc_int16_pairs(a, b, sums) (sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16))
#endif
#endif

#endif
