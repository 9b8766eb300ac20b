/* One set of weights, checked, placed on a device and prepared. It never changes afterwards: new
   weights are a new set, and each call holds the set with which it started. */
#include "runtime.h"

typedef struct {
  int64_t users;
  block *originals; /* On the host, so that the model can move and be saved. */
  block *resident;  /* What `prepare` computes and, on a device, the originals that `run` reads. */
  void *buffers[];  /* Those of a call, less its inputs and outputs. */
} weights;

static int64_t first_packed(void) {
  return model.interface.input_count + model.interface.param_count + model.interface.output_count;
}

static int64_t buffer_count(void) { return first_packed() + model.packed_count; }

static int64_t param_bytes(int64_t param) {
  docc_tensor tensor = tensor_like(&model.interface.params[param]);
  return bytes_of(&tensor);
}

/* Weights lie one after another. */
static int64_t room_for(int64_t param) { return round_up(param_bytes(param), ALIGNMENT); }

static void release_weights(void *owner) {
  weights *old = owner;
  if (!old || __atomic_sub_fetch(&old->users, 1, __ATOMIC_ACQ_REL)) return;
  free_block(old->originals), free_block(old->resident), free(old);
}

static weights *retain(weights *held) {
  if (held) __atomic_add_fetch(&held->users, 1, __ATOMIC_RELAXED);
  return held;
}

/* Where new values come from. Their names, dtypes and shapes are checked before any is read. */
typedef struct {
  const char *label;
  docc_status mismatch;
  int descriptor; /* Of a file whose tensors start at `start`, or else -1. */
  int64_t start;
  const char *memory; /* The contents of such a file, or else null. */
  struct offer {
    bool given;
    const char *data; /* Null for one that lies `offset` bytes after `start`. */
    int64_t offset, bytes;
  } *offers; /* One for each name of the model. */
} source;

static docc_status offer(source *from, const char *name, const docc_tensor *tensor,
                         const char *got, int64_t offset, docc_error *error) {
  int64_t n = 0;
  while (n < model.name_count && strcmp(model.names[n].text, name)) n++;
  if (n == model.name_count)
    return fail(error, from->mismatch, "%s: the model has no weight \"%.400s\"; it has %" PRId64
                "%s%s%s", from->label, name, model.interface.param_count, n ? ", such as \"" : "",
                n ? model.names[0].text : "", n ? "\"" : "");
  const docc_spec *spec = &model.interface.params[model.names[n].param];
  if (!fits(spec, tensor))
    return fail(error, from->mismatch, "%s: weight \"%s\": expected %s, but got %s", from->label,
                name, spec->text, got ? got : describe(tensor).text);
  if (from->offers[n].given)
    return fail(error, from->mismatch, "%s: weight \"%s\" is given twice", from->label, name);
  from->offers[n] = (struct offer){true, tensor->data, offset, bytes_of(tensor)};
  return DOCC_OK;
}

static docc_status offer_entry(void *context, const file_entry *entry, docc_error *error) {
  source *from = context;
  int64_t start = entry->offsets[0], end = entry->offsets[1];
  for (int64_t n = 0; n < model.name_count; n++) {
    const struct offer *other = &from->offers[n];
    if (start < other->offset + other->bytes && other->offset < end)
      return fail(error, DOCC_ERROR_FILE, "%s: \"%.400s\" and \"%s\" overlap", from->label,
                  entry->name, model.names[n].text);
  }
  const char *got = entry->tensor.dtype < 0 ? entry->dtype : NULL;
  return offer(from, entry->name, &entry->tensor, got, start, error);
}

static docc_status offer_tensors(source *from, const char *const *names, const docc_tensor *values,
                                 int64_t count, docc_error *error) {
  for (int64_t i = 0; i < count; i++) {
    TRY(offer(from, names[i], &values[i], NULL, 0, error));
    if (values[i].device && !docc_same_kind_(values[i].device, "cpu"))
      return fail(error, DOCC_ERROR_INPUT, "weight \"%s\" is on %s, but weights are given on cpu. "
                  "Move it with .to(\"cpu\").", names[i], values[i].device);
    if (!values[i].data && bytes_of(&values[i]))
      return fail(error, DOCC_ERROR_INPUT, "weight \"%s\" has no data", names[i]);
  }
  return DOCC_OK;
}

static docc_status read_at(const source *from, int64_t offset, char *to, int64_t bytes,
                           docc_error *error) {
  if (from->memory) return memcpy(to, from->memory + offset, bytes), DOCC_OK;
  while (bytes > 0) {
    ssize_t count = pread(from->descriptor, to, bytes, offset);
    if (count > 0) to += count, offset += count, bytes -= count;
    else if (!count || errno != EINTR)
      return fail(error, DOCC_ERROR_FILE, "cannot read %s: %s", from->label,
                  count ? strerror(errno) : "it was truncated meanwhile");
  }
  return DOCC_OK;
}

static docc_status offer_file(source *from, int64_t length, docc_error *error) {
  uint64_t header_bytes = 0;
  if (length >= 8) TRY(read_at(from, 0, (char *)&header_bytes, 8, error));
  if (header_bytes > DOCC_MAX_HEADER_BYTES)
    return fail(error, DOCC_ERROR_FILE, "%s is not safetensors, or its header of %" PRIu64 " bytes "
                "is past the limit of %d", from->label, header_bytes, DOCC_MAX_HEADER_BYTES);
  from->start = 8 + (int64_t)header_bytes;
  if (length < from->start)
    return fail(error, DOCC_ERROR_FILE, "%s is truncated: expected at least %" PRId64 " bytes, "
                "found %" PRId64, from->label, from->start, length);
  char *header = calloc(header_bytes + 1, 1);
  if (!header) return no_memory(header_bytes, "cpu", error);
  docc_status status = read_at(from, 8, header, header_bytes, error);
  if (!status)
    status = read_header(from->label, header, header_bytes, length - from->start, offer_entry, from,
                         error);
  free(header);
  return status;
}

static docc_status read_offer(const source *from, const struct offer *one, char *to, int64_t bytes,
                              docc_error *error) {
  if (one->data) return memcpy(to, one->data, bytes), DOCC_OK;
  return read_at(from, from->start + one->offset, to, bytes, error);
}

/* A weight that is given under several of its names must be the same under each. */
static docc_status read_param(const source *from, int64_t param, char *to, const char *kept,
                              docc_error *error) {
  const char *first = NULL;
  int64_t bytes = param_bytes(param);
  for (int64_t n = 0; n < model.name_count; n++) {
    if (model.names[n].param != param || !from->offers[n].given) continue;
    block *again = NULL;
    if (first) TRY(new_block(&HOST, bytes, &again, error));
    docc_status status = read_offer(from, &from->offers[n], first ? again->data : to, bytes, error);
    if (!status && first && memcmp(to, again->data, bytes))
      status = fail(error, from->mismatch, "%s: \"%s\" and \"%s\" are one weight in the model, but "
                    "their values differ", from->label, first, model.names[n].text);
    free_block(again);
    TRY(status);
    first = model.names[n].text;
  }
  if (first) return DOCC_OK;
  if (kept && model.params[param].optional) return memcpy(to, kept, bytes), DOCC_OK;
  const docc_spec *spec = &model.interface.params[param];
  return fail(error, from->mismatch, "%s: expected the weight \"%s\", %s, but it is missing",
              from->label, spec->name, spec->text);
}

static docc_status read_originals(weights *fresh, const source *from, const weights *old,
                                  docc_error *error) {
  int64_t total = 0;
  for (int64_t p = 0; p < model.interface.param_count; p++) total += room_for(p);
  TRY(new_block(&HOST, total, &fresh->originals, error));
  for (int64_t p = 0, offset = 0; p < model.interface.param_count; offset += room_for(p++)) {
    char *to = fresh->buffers[model.params[p].buffer] = fresh->originals->data + offset;
    TRY(read_param(from, p, to, old ? old->originals->data + offset : NULL, error));
  }
  return DOCC_OK;
}

/* Gives the buffers their addresses on `where`. Those that only `prepare` reads go to `passing`. */
static docc_status lay_out(weights *fresh, const place *where, block **passing, docc_error *error) {
  int64_t uploads = where->is_host ? 0 : model.interface.param_count, bytes[2] = {0, 0};
  for (int64_t p = 0; p < uploads; p++) bytes[model.params[p].read_by_run] += room_for(p);
  for (int64_t k = 0; k < model.packed_count; k++)
    bytes[true] += round_up(model.packed_bytes[k], ALIGNMENT);
  TRY(new_block(where, bytes[false], passing, error));
  TRY(new_block(where, bytes[true], &fresh->resident, error));

  char *next[2] = {(*passing)->data, fresh->resident->data};
  for (int64_t p = 0; p < uploads; p++) {
    void **buffer = &fresh->buffers[model.params[p].buffer];
    char **to = &next[model.params[p].read_by_run];
    TRY(transfer(where, *to, &HOST, *buffer, param_bytes(p), error));
    *buffer = *to, *to += room_for(p);
  }
  for (int64_t k = 0; k < model.packed_count; k++) {
    fresh->buffers[first_packed() + k] = next[true];
    next[true] += round_up(model.packed_bytes[k], ALIGNMENT);
  }
  return DOCC_OK;
}

static docc_status prepare(weights *fresh, const place *where, int64_t threads, docc_error *error) {
  block *passing = NULL, *workspace = NULL;
  int64_t no_sizes[model.symbol_count + 1];
  memset(no_sizes, 0, sizeof no_sizes);
  docc_call call = {.buffers = fresh->buffers, .sizes = no_sizes, .threads = threads};
  int32_t previous;
  TRY(enter(where, &previous, error));
  docc_status status = lay_out(fresh, where, &passing, error);
  if (!status) status = new_block(where, docc_prepare_workspace(&call), &workspace, error);
  if (!status) {
    call.workspace = workspace->data;
    int32_t queued = docc_prepare(&call);
    status = status_of(queued ? queued : docc_device_finish(&call), error);
  }
  free_block(workspace), free_block(passing);
  docc_device_leave(previous);
  for (int64_t p = 0; p < model.interface.param_count; p++)
    if (!model.params[p].read_by_run) fresh->buffers[model.params[p].buffer] = NULL;
  return status;
}

static docc_status new_weights(const source *from, const weights *old, const place *where,
                               int64_t threads, weights **made, docc_error *error) {
  weights *fresh = calloc(1, sizeof *fresh + buffer_count() * sizeof(void *));
  if (!fresh) return no_memory(sizeof *fresh, "cpu", error);
  fresh->users = 1;
  docc_status status = read_originals(fresh, from, old, error);
  if (!status) status = prepare(fresh, where, threads, error);
  if (status) release_weights(fresh);
  else *made = fresh;
  return status;
}
