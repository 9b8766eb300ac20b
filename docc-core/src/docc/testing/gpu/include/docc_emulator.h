/* What the parts of the stand-in driver share with each other, and with the kernels they run. */
#ifndef DOCC_EMULATOR_H
#define DOCC_EMULATOR_H

#ifdef __cplusplus
/* Unrolling would only make kernels slow to compile. */
#define _Pragma(text)
#define __device__
#define __global__
#define __shared__ static __attribute__((aligned(256)))
#define __launch_bounds__(...)
#define DOCC_EMULATED extern "C"
#else
#define DOCC_EMULATED __attribute__((visibility("default")))
#endif

DOCC_EMULATED unsigned docc_emulated_thread(void) __attribute__((const));
DOCC_EMULATED unsigned docc_emulated_block(void) __attribute__((const));
DOCC_EMULATED void docc_emulated_barrier(void);
DOCC_EMULATED unsigned docc_emulated_read_lane(unsigned word, unsigned lane);
DOCC_EMULATED void docc_emulated_abort(void);

/* A lane's registers for one operand of a matrix instruction. */
typedef float docc_emulated_sums __attribute__((vector_size(16)));
typedef unsigned docc_emulated_words __attribute__((vector_size(16)));

#ifndef __cplusplus
#include <stdint.h>

/* stand_in.py mirrors this. */
typedef struct {
  int64_t calls;           /* Into the driver. */
  int64_t launches;        /* Of single kernels, outside captures. */
  int64_t graph_launches;
  int64_t graphs;          /* That are instantiated and not destroyed. */
  int64_t node_changes;    /* In graphs that are instantiated. */
  int64_t captures;        /* That were begun. */
  int64_t other_launches;  /* Of kernels that docc has not built. They do nothing. */
  int64_t waits;           /* Times that the host has waited for the device. */
  int64_t matrix_products; /* Instructions that warps have run. */
  int64_t bank_conflicts;  /* Accesses of a lane that wait for another word in their bank. */
  int64_t bytes_in, bytes_out;
  int64_t allocations;        /* That are not freed. */
  int64_t failing_call;       /* The call with this number, counted from 1, fails. */
  int64_t counts_conflicts;   /* That takes time. */
  int64_t has_wrong_matrices; /* Matrix instructions put their results in the wrong lanes. */
} docc_emulator_panel;
#endif

#endif
