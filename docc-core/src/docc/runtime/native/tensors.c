/* Element types, and the checks and sizes that follow from the shapes of a call's inputs. */
#include <math.h>

#include "runtime.h"

static const struct {
  const char *name, *in_safetensors;
  int bytes;
} DTYPES[] = {
    [DOCC_FLOAT32] = {"float32", "F32", 4}, [DOCC_FLOAT64] = {"float64", "F64", 8},
    [DOCC_FLOAT16] = {"float16", "F16", 2}, [DOCC_BFLOAT16] = {"bfloat16", "BF16", 2},
    [DOCC_INT8] = {"int8", "I8", 1},        [DOCC_INT16] = {"int16", "I16", 2},
    [DOCC_INT32] = {"int32", "I32", 4},     [DOCC_INT64] = {"int64", "I64", 8},
    [DOCC_UINT8] = {"uint8", "U8", 1},      [DOCC_UINT16] = {"uint16", "U16", 2},
    [DOCC_UINT32] = {"uint32", "U32", 4},   [DOCC_UINT64] = {"uint64", "U64", 8},
    [DOCC_BOOL] = {"bool", "BOOL", 1},
};
enum { DTYPE_COUNT = sizeof DTYPES / sizeof *DTYPES };

typedef struct {
  char text[400];
} phrase;

__attribute__((format(printf, 2, 3))) static void append(phrase *to, const char *format, ...) {
  size_t used = strlen(to->text);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(to->text + used, sizeof to->text - used, format, arguments);
  va_end(arguments);
}

/* Such as "float32[1, 3]". The tensor may hold anything. */
static phrase describe(const docc_tensor *tensor) {
  phrase said = {""};
  bool known = tensor->dtype >= 0 && tensor->dtype < DTYPE_COUNT;
  append(&said, "%s[", known ? DTYPES[tensor->dtype].name : "unknown");
  if (tensor->rank < 0 || tensor->rank > DOCC_MAX_RANK) append(&said, "rank %d", tensor->rank);
  else
    for (int d = 0; d < tensor->rank; d++)
      append(&said, "%s%" PRId64, d ? ", " : "", tensor->shape[d]);
  append(&said, "]");
  return said;
}

/* -1 if the tensor is malformed or too large. */
static int64_t bytes_of(const docc_tensor *tensor) {
  if (tensor->dtype < 0 || tensor->dtype >= DTYPE_COUNT) return -1;
  if (tensor->rank < 0 || tensor->rank > DOCC_MAX_RANK) return -1;
  double bytes = DTYPES[tensor->dtype].bytes;
  bool empty = false;
  for (int d = 0; d < tensor->rank; d++) {
    if (tensor->shape[d] < 0) return -1;
    if (tensor->shape[d]) bytes *= (double)tensor->shape[d];
    else empty = true;
  }
  return bytes > MAX_BYTES ? -1 : empty ? 0 : (int64_t)bytes;
}

static docc_tensor tensor_like(const docc_spec *spec) {
  docc_tensor tensor = {.dtype = spec->dtype, .rank = spec->rank};
  for (int d = 0; d < spec->rank; d++) tensor.shape[d] = spec->shape[d];
  return tensor;
}

static bool fits(const docc_spec *spec, const docc_tensor *tensor) {
  if (tensor->dtype != spec->dtype || tensor->rank != spec->rank) return false;
  for (int d = 0; d < spec->rank; d++)
    if (spec->shape[d] >= 0 && spec->shape[d] != tensor->shape[d]) return false;
  return true;
}

static phrase names_of(const docc_spec *specs, int64_t count) {
  phrase names = {""};
  for (int64_t i = 0; i < count; i++) append(&names, "%s\"%s\"", i ? ", " : "", specs[i].name);
  return names;
}

static docc_status check_count(const char *what, const docc_spec *specs, int64_t expected,
                               int64_t got, docc_error *error) {
  if (got == expected) return DOCC_OK;
  return fail(error, DOCC_ERROR_INPUT, "expected %" PRId64 " %s%s (%s), but got %" PRId64, expected,
              what, expected == 1 ? "" : "s", names_of(specs, expected).text, got);
}

static docc_status check_shape(const docc_spec *spec, const docc_tensor *input, docc_error *error) {
  if (!fits(spec, input))
    return fail(error, DOCC_ERROR_INPUT, "input \"%s\": expected %s, but got %s", spec->name,
                spec->text, describe(input).text);
  if (bytes_of(input) >= 0) return DOCC_OK;
  return fail(error, DOCC_ERROR_INPUT, "input \"%s\": %s is negative or too large", spec->name,
              describe(input).text);
}

static docc_status check_address(const docc_spec *spec, const docc_tensor *input, const void *data,
                                 docc_error *error) {
  if (!bytes_of(input) || (data && (uintptr_t)data % DTYPES[spec->dtype].bytes == 0)) return DOCC_OK;
  return fail(error, DOCC_ERROR_INPUT, "input \"%s\": expected an address aligned for %s, but got %p",
              spec->name, DTYPES[spec->dtype].name, data);
}

static bool is_size(double value) { return fabs(value) <= MAX_BYTES; }

/* Such as `batch = 2 (from input "x")`. */
static phrase dimensions(const entry_tables *entry, const double *values) {
  phrase said = {""};
  for (int64_t i = 0; i < entry->dimension_count; i++) {
    const dimension *each = &entry->dimensions[i];
    append(&said, "%s%s = %.0f ", i ? ", " : "", each->name, values[each->value]);
    if (each->input < 0) append(&said, "(from the session)");
    else append(&said, "(from input \"%s\")", entry->described.interface.inputs[each->input].name);
  }
  return said;
}

/* Checks the shapes of the inputs, given the `rows` of growing state. Gives the entry's values, the
   sizes of a docc_call and the outputs' shapes. */
static docc_status solve(const entry_tables *entry, const docc_tensor *inputs, int64_t rows,
                         double *values, int64_t *sizes, docc_tensor *outputs, docc_error *error) {
  const docc_interface *face = &entry->described.interface;
  double extents[face->input_count * DOCC_MAX_RANK + 1];
  int64_t count = 0;
  for (int64_t i = 0; i < face->input_count; i++) {
    TRY(check_shape(&face->inputs[i], &inputs[i], error));
    for (int d = 0; d < inputs[i].rank; d++) extents[count++] = (double)inputs[i].shape[d];
  }
  extents[count] = (double)rows;
  entry->solve(extents, values);

  for (int64_t i = 0; i < face->input_count; i++)
    for (int d = 0; d < inputs[i].rank; d++)
      if (values[entry->inputs[i].extents[d]] != (double)inputs[i].shape[d])
        return fail(error, DOCC_ERROR_INPUT, "input \"%s\": expected %s with %s, but got %s",
                    face->inputs[i].name, face->inputs[i].text, dimensions(entry, values).text,
                    describe(&inputs[i]).text);
  for (int64_t c = 0; c < entry->condition_count; c++)
    if (values[entry->conditions[c].value] != 1)
      return fail(error, DOCC_ERROR_INPUT, "%s, but got %s", entry->conditions[c].text,
                  dimensions(entry, values).text);

  bool sound = true;
  for (int64_t s = 0; s < entry->symbol_count; s++) {
    double value = values[entry->symbols[s].value];
    sound &= is_size(value);
    sizes[entry->symbols[s].position] = sound ? (int64_t)value : 0;
  }
  for (int64_t o = 0; o < face->output_count; o++) {
    outputs[o] = tensor_like(&face->outputs[o]);
    for (int d = 0; d < outputs[o].rank; d++) {
      double extent = values[entry->outputs[o].extents[d]];
      outputs[o].shape[d] = is_size(extent) ? (int64_t)extent : -1;
    }
    sound &= bytes_of(&outputs[o]) >= 0;
  }
  if (sound) return DOCC_OK;
  return fail(error, DOCC_ERROR_INPUT, "a size is negative or too large with %s",
              dimensions(entry, values).text);
}
