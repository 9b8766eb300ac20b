/* New values for the weights, from a file or from the caller's tensors: checked, hashed and read. */
#include "runtime.h"

static int64_t param_count(void) { return docc_model.interface.param_count; }

static bool is_state(int64_t param) {
  return param >= 0 && param < param_count() && docc_model.params[param].is_state;
}

static int64_t param_bytes(int64_t param) {
  docc_tensor tensor = tensor_like(&docc_model.interface.params[param]);
  return bytes_of(&tensor);
}

/* Where new values come from. Their names, dtypes and shapes are checked before any is read. */
typedef struct {
  const char *label;
  docc_status mismatch;
  int descriptor; /* Of a file whose tensors start at `start`, or else -1. */
  int64_t start;
  const char *memory; /* The contents of such a file, or else null. */
  file_notes notes;
  struct offer {
    bool given;
    const char *data; /* Null for one that lies `offset` bytes after `start`. */
    int64_t offset, bytes; /* State that is all zeros has no bytes. */
    bool was_read;
    uint64_t hash;
  } *offers; /* One for each name of the model. */
} source;

static docc_status start_offers(source *from, docc_error *error) {
  from->offers = calloc(docc_model.name_count + 1, sizeof *from->offers);
  return from->offers ? DOCC_OK : no_memory(sizeof *from->offers, "cpu", error);
}

/* Under the first of its names that was given, or else null. */
static struct offer *offer_of(const source *from, int64_t param) {
  for (int64_t n = 0; n < docc_model.name_count; n++)
    if (docc_model.names[n].param == param && from->offers[n].given) return &from->offers[n];
  return NULL;
}

static bool is_all_zeros(const char *bytes, int64_t length) {
  return length > 0 && !*bytes && !memcmp(bytes, bytes + 1, length - 1);
}

/* Gives the count of names if it is none of them. */
static int64_t find_name(const char *name) {
  int64_t n = 0;
  while (n < docc_model.name_count && strcmp(docc_model.names[n].text, name)) n++;
  return n;
}

static docc_status offer(source *from, const char *name, const docc_tensor *tensor,
                         const char *got, int64_t offset, docc_error *error) {
  int64_t n = find_name(name);
  if (n == docc_model.name_count)
    return fail(error, from->mismatch, "%s: the model has no weight \"%.400s\"; it has %" PRId64
                "%s%s%s", from->label, name, param_count(), n ? ", such as \"" : "",
                n ? docc_model.names[0].text : "", n ? "\"" : "");
  const docc_spec *spec = &docc_model.interface.params[docc_model.names[n].param];
  bool may_be_blank = is_state(docc_model.names[n].param);
  bool is_blank = may_be_blank && tensor->dtype == spec->dtype && tensor->rank == 1 && !*tensor->shape;
  if (!is_blank && !fits(spec, tensor))
    return fail(error, from->mismatch, "%s: weight \"%s\": expected %s, but got %s", from->label,
                name, spec->text, got ? got : describe(tensor).text);
  if (from->offers[n].given)
    return fail(error, from->mismatch, "%s: weight \"%s\" is given twice", from->label, name);
  is_blank |= may_be_blank && tensor->data && is_all_zeros(tensor->data, bytes_of(tensor));
  from->offers[n] = (struct offer){true, tensor->data, offset, is_blank ? 0 : bytes_of(tensor)};
  return DOCC_OK;
}

static docc_status offer_entry(void *context, const file_entry *entry, docc_error *error) {
  source *from = context;
  int64_t start = entry->offsets[0], end = entry->offsets[1];
  for (int64_t n = 0; n < docc_model.name_count; n++) {
    const struct offer *other = &from->offers[n];
    if (start < other->offset + other->bytes && other->offset < end)
      return fail(error, DOCC_ERROR_FILE, "%s: \"%.400s\" and \"%s\" overlap", from->label,
                  entry->name, docc_model.names[n].text);
  }
  const char *got = entry->tensor.dtype < 0 ? entry->dtype : NULL;
  return offer(from, entry->name, &entry->tensor, got, start, error);
}

static docc_status offer_tensors(source *from, const char *const *names, const docc_tensor *values,
                                 int64_t count, docc_error *error) {
  for (int64_t i = 0; i < count; i++) {
    if (values[i].device && !docc_same_kind_(values[i].device, "cpu"))
      return fail(error, DOCC_ERROR_INPUT, "weight \"%s\" is on %s, but weights are given on cpu. "
                  "Move it with .to(\"cpu\").", names[i], values[i].device);
    TRY(offer(from, names[i], &values[i], NULL, 0, error));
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
                         &from->notes, error);
  free(header);
  return status;
}

/* A tensor's hash is that of its last piece, and each piece's seed is the hash of the one before. */
enum { PIECE = 1 << 20 };

/* `to` has room for all of it. With `advances` false it has room for one piece, and gets no result. */
static docc_status read_offer(const source *from, struct offer *one, char *to, bool advances,
                              docc_error *error) {
  uint64_t hash = 0;
  if (one->was_read && !advances) return DOCC_OK;
  for (int64_t done = 0; done < one->bytes; done += PIECE, to += advances * PIECE) {
    int64_t bytes = at_most(one->bytes - done, PIECE);
    if (one->data) memcpy(to, one->data + done, bytes);
    else TRY(read_at(from, from->start + one->offset + done, to, bytes, error));
    hash = hash_of(to, bytes, hash);
  }
  if (one->was_read && one->hash != hash)
    return fail(error, from->mismatch, "%s changed while it was being read", from->label);
  one->was_read = true, one->hash = hash;
  return DOCC_OK;
}

/* Adds to `checksum` each name's hash, seeded with its tensor's. `to` may be null. */
static docc_status read_param(const source *from, int64_t param, char *to, char *piece,
                              uint64_t *checksum, docc_error *error) {
  const struct offer *first = offer_of(from, param);
  for (int64_t n = 0; n < docc_model.name_count; n++) {
    struct offer *one = &from->offers[n];
    if (docc_model.names[n].param != param || !one->given) continue;
    bool stores = to && one == first;
    TRY(read_offer(from, one, stores ? to : piece, stores, error));
    if (one->hash != first->hash)
      return fail(error, from->mismatch, "%s: \"%s\" and \"%s\" are one weight in the model, but "
                  "their values differ", from->label, docc_model.names[first - from->offers].text,
                  docc_model.names[n].text);
    *checksum += hash_of_text(docc_model.names[n].text, one->hash);
  }
  return DOCC_OK;
}

static docc_status missing(const source *from, int64_t param, const char *why, docc_error *error) {
  const docc_spec *spec = &docc_model.interface.params[param];
  return fail(error, from->mismatch, "%s: expected the weight \"%s\", %s, but it is missing%s",
              from->label, spec->name, spec->text, why);
}

/* Only a file that docc has written has a checksum and names a model. */
static docc_status check_notes(const source *from, uint64_t checksum, bool is_first,
                               docc_error *error) {
  const file_notes *notes = &from->notes;
  if (*notes->checksum && strtoull(notes->checksum, NULL, 16) != checksum)
    return fail(error, DOCC_ERROR_FILE, "%s is damaged: its tensors do not match its checksum. Copy "
                "it again. If you have edited it, save it without the metadata.", from->label);
  /* A folder that is being copied over holds parts of two exports. Later weights are a choice. */
  if (is_first && *notes->model_id && strcmp(notes->model_id, docc_model.interface.model_id))
    return fail(error, DOCC_ERROR_FILE, "%s belongs to model %s, but expected %s", from->label,
                notes->model_id, docc_model.interface.model_id);
  return DOCC_OK;
}
