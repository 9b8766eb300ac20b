/* The types through which programs reach the library of an exported model. */
#ifndef DOCC_ABI_H
#define DOCC_ABI_H

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define DOCC_ABI_VERSION 1    /* Of the structures below. */
#define DOCC_FORMAT_VERSION 2 /* Of the folder: the latest. */
#define DOCC_MAX_RANK 16
#define DOCC_MAX_HEADER_BYTES (16 << 20) /* Of a manifest, and of the header of a weights file. */

typedef enum docc_status {
  DOCC_OK,
  DOCC_ERROR_INPUT,   /* A wrong count, name, shape, dtype or device of a tensor. */
  DOCC_ERROR_FILE,    /* Missing, damaged, too new, or part of another model. */
  DOCC_ERROR_DEVICE,  /* Not exported, not present, or failing. */
  DOCC_ERROR_MEMORY,  /* An allocation failed. */
  DOCC_ERROR_INDEX,   /* The model met an index out of range, such as an unknown token. */
  DOCC_ERROR_DIVISION /* The model divided an integer by zero. */
} docc_status;

typedef struct docc_error {
  char text[1024];
} docc_error;

typedef enum docc_dtype {
  DOCC_FLOAT32, DOCC_FLOAT64, DOCC_FLOAT16, DOCC_BFLOAT16,
  DOCC_INT8, DOCC_INT16, DOCC_INT32, DOCC_INT64,
  DOCC_UINT8, DOCC_UINT16, DOCC_UINT32, DOCC_UINT64,
  DOCC_BOOL
} docc_dtype;

/* Row-major, with no gaps. To describe your own memory, leave the last two fields zero. */
typedef struct docc_tensor {
  void *data;
  int32_t dtype; /* A docc_dtype. */
  int32_t rank;
  int64_t shape[DOCC_MAX_RANK];
  const char *device; /* Such as "cuda:1". Null is "cpu". */
  void (*release)(void *owner);
  void *owner;
} docc_tensor;

/* What a model takes or gives in one place. */
typedef struct docc_spec {
  const char *name;
  int32_t dtype;
  int32_t rank;
  const int64_t *shape; /* -1 where it is dynamic. */
  const char *text;     /* Such as "float32[batch, 1000]". */
} docc_spec;

typedef struct docc_interface {
  const char *model_id;
  int64_t input_count, output_count, param_count;
  const docc_spec *inputs, *outputs, *params;
} docc_interface;

/* One method of a model. */
typedef struct docc_entry {
  const char *name;
  int32_t by_name_only; /* Its inputs are not in the order of the method that was exported. */
  docc_interface interface;
} docc_entry;

/* A session: a loaded model, which it may share with others, and state of its own. */
typedef struct docc_instance docc_instance;

/* The ABI: each library exports one of these as `docc_exported`. The functions of docc.h are the
   easier way to use it, and say what its members do. Those here serve the model's first entry. */
typedef struct docc_api {
  int64_t abi_version;
  const docc_interface *model;
  const char *(*unsupported)(void); /* Null, or what this machine lacks. */
  int32_t (*dlpack_type)(void);
  docc_status (*create)(const char *device, docc_instance **, docc_error *);
  void (*destroy)(docc_instance *);
  const char *(*device)(const docc_instance *);
  int64_t (*threads)(docc_instance *, int64_t count);
  docc_status (*load_file)(docc_instance *, const char *path, docc_error *);
  docc_status (*load_memory)(docc_instance *, const void *bytes, int64_t length, docc_error *);
  docc_status (*set_params)(docc_instance *, const char *const *names, const docc_tensor *values,
                            int64_t count, docc_error *);
  /* One set of weights in host memory, as `param_count` tensors to read and then release. */
  docc_status (*get_params)(docc_instance *, docc_tensor *values, docc_error *);
  /* What can be checked of one input without the others, and apart from its device. */
  docc_status (*check_input)(int64_t position, const docc_tensor *, docc_error *);
  docc_status (*forward)(docc_instance *, const docc_tensor *inputs, int64_t input_count,
                         docc_tensor *outputs, int64_t output_count, docc_error *);
  /* The time of `calls` runs in a row, by the device's clock. */
  docc_status (*time)(docc_instance *, const docc_tensor *inputs, int64_t input_count,
                      int64_t calls, double *seconds, docc_error *);
  /* Among the host and the devices of this library's kind. */
  docc_status (*copy)(const docc_tensor *, const char *device, docc_tensor *copy, docc_error *);
} docc_api;

typedef struct docc_request {
  int64_t entry;
  int64_t by_name; /* Whether the caller has gone by names to put the inputs in order. */
  const docc_tensor *inputs;
  int64_t input_count;
  docc_tensor *outputs;
  int64_t output_count;
} docc_request;

/* How a language model's tokens are chosen. Each field but the first may be left zero. */
typedef struct docc_sampling {
  int64_t max_new_tokens;     /* Negative for no limit. */
  double temperature;         /* 0 takes the likeliest token, whatever the next three say. */
  int64_t top_k;              /* Draws from this many of the likeliest tokens, or with 0 from all. */
  double top_p;               /* And among those from the fewest that hold this share. 0 is as 1. */
  uint64_t seed;              /* An equal one gives equal tokens. */
  const int64_t *stop_tokens; /* Null for the model's own. */
  int64_t stop_count;
} docc_sampling;

typedef struct docc_generation docc_generation;

/* Exported as `docc_exported_sessions`. A library of docc 0.1 lacks it: such a model has one entry,
   called "forward", and no state. */
typedef struct docc_session_api {
  int64_t abi_version;
  const docc_entry *(*entry)(int64_t position); /* Null past the last. */
  /* Another session on the same loaded model, with fresh state or with a copy. */
  docc_status (*open)(docc_instance *, int32_t copies, docc_instance **, docc_error *);
  docc_status (*reset)(docc_instance *, docc_error *);
  docc_status (*call)(docc_instance *, const docc_request *, docc_error *);
  /* A call into the caller's memory. The request gives only shapes and devices, of the outputs too,
     and stays as it is. `addresses` are those of the inputs and then of the outputs. */
  docc_status (*call_into)(docc_instance *, const docc_request *, void *const *addresses);
  /* A copy on the host. Its data is null unless `param` is state that a call has used. */
  docc_status (*get_state)(docc_instance *, int64_t param, docc_tensor *value, docc_error *);
  docc_status (*set_state)(docc_instance *, int64_t param, const docc_tensor *value, docc_error *);
  /* Runs a prompt in a session, which must outlive the generation. A library knows no stop tokens
     of its own. With `keeps_up` the session sees each token before the caller does, and without it
     only when the next is asked for. */
  docc_status (*start_generation)(docc_instance *, int32_t keeps_up, const int64_t *prompt,
                                  int64_t length, const docc_sampling *, docc_generation **,
                                  docc_error *);
  docc_status (*next_token)(docc_generation *, int64_t *token, docc_error *); /* -1 at the end. */
  void (*end_generation)(docc_generation *);
  docc_status (*seed)(docc_instance *, uint64_t seed, docc_error *);
} docc_session_api;

__attribute__((format(printf, 3, 4))) static inline docc_status
docc_fail_(docc_error *error, docc_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (error) vsnprintf(error->text, sizeof error->text, format, arguments);
  va_end(arguments);
  return status;
}

/* Whether two devices, such as "cuda" and "cuda:1", are of one kind. */
static inline int docc_same_kind_(const char *a, const char *b) {
  size_t length = strcspn(a, ":");
  return length == strcspn(b, ":") && !strncmp(a, b, length);
}

static inline docc_status docc_open_file_(const char *path, FILE **file, struct stat *about,
                                          docc_error *error) {
  int missing = stat(path, about);
  if (!missing && !S_ISREG(about->st_mode))
    return docc_fail_(error, DOCC_ERROR_FILE, "%s is not a regular file", path);
  if (missing || !(*file = fopen(path, "rbe")))
    return docc_fail_(error, DOCC_ERROR_FILE, "cannot read %s: %s", path, strerror(errno));
  return DOCC_OK;
}

#endif
