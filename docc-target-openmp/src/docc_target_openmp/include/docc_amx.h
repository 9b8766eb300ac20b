/* Intel's matrix unit. isa/amx.py says how its registers are used. */
#ifndef DOCC_AMX_H
#define DOCC_AMX_H

#include "docc_isa.h"

/* Whether Linux lets this process use the unit. The first call asks for that. */
bool docc_may_use_amx(void);

#ifdef __AMX_TILE__
#define docc_has_amx docc_may_use_amx
#define DOCC_AMX(...) __asm__ volatile(__VA_ARGS__)
#else /* So that any CPU can test the rest of the kernel. */
#define docc_has_amx() false
#define DOCC_AMX(...)
#endif

/* Gives each register 16 rows of 64 bytes. */
#define docc_amx_begin() DOCC_AMX("ldtilecfg %0" : : "m"(docc_amx_shapes))
static const DOCC_ALIGNED struct {
  uint8_t palette, unused[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} docc_amx_shapes = {1, {0}, {[0 ... 7] = 64}, {[0 ... 7] = 16}};

/* Linux then need not save the registers when it switches threads. */
#define docc_amx_end() DOCC_AMX("tilerelease")

/* A register is given by its number, and a stride is in bytes. */
#define DOCC_AMX_MOVE(text, tile, address, stride) \
  DOCC_AMX(text : : "i"(tile), "r"(address), "r"((int64_t)(stride)) : "memory")
#define docc_amx_load(...) DOCC_AMX_MOVE("tileloadd (%1,%2,1), %%tmm%c0", __VA_ARGS__)
#define docc_amx_store(...) DOCC_AMX_MOVE("tilestored %%tmm%c0, (%1,%2,1)", __VA_ARGS__)
/* Loads what need not stay in the first-level cache. */
#define docc_amx_stream(...) DOCC_AMX_MOVE("tileloaddt1 (%1,%2,1), %%tmm%c0", __VA_ARGS__)
#define docc_amx_zero(tile) DOCC_AMX("tilezero %%tmm%c0" : : "i"(tile))

/* For each row r and k < 16:  sums[r] = docc_<name>(word k of a[r], b[k], sums[r])
   Floats are added in another order. */
#define DOCC_AMX_DOT(instruction, sums, a, b) \
  DOCC_AMX(instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(a), "i"(b))
#define docc_amx_uint8_quads(...) DOCC_AMX_DOT("tdpbusd", __VA_ARGS__)
#define docc_amx_paired(...) DOCC_AMX_DOT("tdpbf16ps", __VA_ARGS__)

#define docc_clear(target, bytes) __builtin_memset(target, 0, bytes)

/* Copies a multiple of four bytes, and reads no others. It may write zeros up to a multiple of 64. */
DOCC_INLINE void docc_copy_words(void *target, const void *source, int64_t bytes) {
#ifdef __AVX512F__
  docc_words line;
  DOCC_ROLLED for (; bytes >= 64; bytes -= 64, source += 64, target += 64) {
    line = docc_line(source);
    __asm__("" : "+v"(line)); /* Or compilers would call memcpy, which is slow on so little. */
    *(docc_words *)target = line;
  }
  if (bytes) {
    uint16_t mask = (1 << bytes / 4) - 1;
    __asm__ volatile("vmovdqu32 (%1), %0%{%2%}%{z%}" : "=v"(line) : "r"(source), "Yk"(mask) : "memory");
    *(docc_words *)target = line;
  }
#else
  __builtin_memcpy(target, source, bytes);
#endif
}

#endif
