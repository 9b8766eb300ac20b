/* The runtime that every library carries. It implements what exports.c lists, over docc_kernel.h
   and docc_device.h.

   runtime.c lists its parts. It is compiled once, and knows a model only by the tables below. */
#ifndef DOCC_RUNTIME_H
#define DOCC_RUNTIME_H

#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <unistd.h>

#include "docc_abi.h"
#include "docc_device.h"

/* No tensor is larger. That leaves room to add sizes, and doubles count exactly up to here. */
#define MAX_BYTES ((int64_t)1 << 47)

#define fail docc_fail_
#define TRY(call)                        \
  do {                                   \
    docc_status failure = (call);        \
    if (failure) return failure;         \
  } while (0)

/* docc/compiler/tables.py writes `docc_model` from these types. A `buffer` is a position among
   those of a docc_call, and a `value` is one among those that an entry's `solve` gives. */

/* A dynamic dimension, with the input that shows it, or -1 if it is the rows of growing state. */
typedef struct {
  const char *name;
  int32_t input, value;
} dimension;

typedef struct {
  const char *text; /* Of the error. */
  int32_t value;
} condition;

typedef struct {
  int32_t input;
  int64_t vocabulary;
} token_input;

/* An extent of an output that depends on data, and its place among the sizes of a docc_call. */
typedef struct {
  int32_t output, axis, position;
} measured_extent;

typedef struct {
  int32_t position, value; /* Its place among the sizes of a docc_call. */
} symbol_binding;

typedef struct {
  int32_t buffer;
  const int32_t *extents; /* The value of each dimension. */
} tensor_binding;

typedef struct {
  int32_t param;
  int32_t buffer, next_buffer; /* The latter is -1 in an entry that only reads it. */
  bool in_place;
  int32_t rows, next_rows; /* Values, which are zero unless it grows. */
} state_binding;

/* One path of an entry. Most entries have only one. */
typedef struct {
  docc_entry described;
  int32_t next_path; /* What to try if a call's shapes do not fit this one. Zero after the last. */
  /* From the extents of all inputs, one after another, and then the rows of growing state. */
  void (*solve)(double *extents, double *values);
  const tensor_binding *inputs, *outputs;
  int64_t first_output; /* Among those of all entries. */
  int64_t value_count, dimension_count, condition_count, symbol_count, state_count;
  int64_t token_input_count, measured_extent_count;
  const dimension *dimensions;
  const condition *conditions;
  const symbol_binding *symbols;
  const state_binding *states;
  const token_input *token_inputs;
  const measured_extent *measured_extents;
} entry_tables;

typedef struct {
  int32_t param, buffer;
} param_binding;

typedef struct {
  bool optional;    /* New weights may leave it out, and it then keeps its value. */
  bool read_by_run; /* Otherwise calls need only what `prepare` has made of it. */
  bool is_state;    /* Its value is the one that each session starts from. */
  int64_t capacity; /* If it is state that grows from no rows: to how many. */
  /* For a rounded weight: what `docc_prepare` can make it of, and last the weight itself. */
  int32_t source_count;
  const param_binding *rounding;
} param_traits;

/* Tied weights have several. */
typedef struct {
  const char *text;
  int32_t param;
} param_name;

typedef struct {
  docc_interface interface; /* Of the first entry. */
  const char *packing;      /* Libraries in which this is equal make equal bytes of equal weights. */
  const param_traits *params;
  int64_t original_count; /* Floats that may be given for rounded params. Their specs follow those. */
  int64_t buffer_count, size_count, output_count;
  int64_t entry_count, name_count, binding_count, packed_count;
  const entry_tables *paths;
  const int32_t *first_paths; /* Of each entry. */
  const param_name *names;
  const param_binding *bindings;
  const int64_t *packed_bytes; /* These buffers come last. */
} description;

extern const description docc_model;

#endif
