/* The runtime that every exported library carries: it implements `docc_api` over docc_kernel.h and
   docc_device.h.

   It is compiled as one unit: this header, the tables that describe the model, then tensors.c,
   memory.c, threads.c, safetensors.c, weights.c and module.c. Each uses only those before it. */
#ifndef DOCC_RUNTIME_H
#define DOCC_RUNTIME_H

#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>

#include "docc.h"
#include "docc_device.h"

/* No tensor is larger. That leaves room to add sizes, and doubles count exactly up to here. */
#define MAX_BYTES ((int64_t)1 << 47)

#define fail docc_fail_
#define TRY(call)                        \
  do {                                   \
    docc_status failure = (call);        \
    if (failure) return failure;         \
  } while (0)

/* docc/exporter/tables.py writes a `description` called `model` from these types. */

/* One step of working out the sizes of a call. `a` and `b` are the positions of earlier steps,
   except for EXTENT, where they are an input and its dimension. */
typedef struct {
  enum { NUMBER, EXTENT, ADD, MUL, DIV, FLOORDIV, MOD, POW, MIN, MAX, FLOOR, CEIL, TRUNC, ROUND,
         EQ, NE, LT, LE, AND, OR, NOT } operation;
  int32_t a, b;
  double number;
} size_step;

/* A dynamic dimension, with the input that shows it. */
typedef struct {
  const char *name;
  int32_t input, step;
} dimension;

typedef struct {
  const char *text;
  int32_t step;
} condition;

/* Where an input or an output goes among the buffers of a call. */
typedef struct {
  int32_t buffer;
  const int32_t *extents; /* The step that gives each dimension. */
} binding;

typedef struct {
  int32_t buffer;
  bool optional;     /* New weights may leave it out, and it then keeps its value. */
  bool read_by_run;  /* Otherwise a device needs it only for `prepare`. */
} param_binding;

/* Tied weights have several. */
typedef struct {
  const char *text;
  int32_t param;
} param_name;

typedef struct {
  docc_interface interface;
  const binding *inputs, *outputs;
  const param_binding *params;
  int64_t name_count, step_count, dimension_count, condition_count, symbol_count, packed_count;
  const param_name *names;
  const size_step *steps;
  const dimension *dimensions;
  const condition *conditions;
  const int32_t *symbols;
  const int64_t *packed_bytes;
} description;

#endif
