/* Reads the header of a safetensors file, which is JSON of one shape:

     {"name": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
      "__metadata__": {"key": "text"}}

   The text is not trusted. Nothing here recurses or allocates. */
#include "runtime.h"

/* The text ends with a zero. Once `expected` is set, every function below does nothing. */
typedef struct {
  char *at;
  const char *expected;
} reader;

static void reject(reader *in, const char *expected) {
  if (!in->expected) in->expected = expected;
}

static bool accept(reader *in, char wanted) {
  if (in->expected) return false;
  in->at += strspn(in->at, " \t\r\n");
  return *in->at == wanted && ++in->at;
}

static void require(reader *in, const char *wanted) {
  if (!accept(in, *wanted)) reject(in, wanted);
}

/* Whether another item of a list or an object follows. `count` have been read. */
static bool has_item(reader *in, int64_t count, char closing) {
  if (accept(in, closing)) return false;
  if (count) require(in, ",");
  return !in->expected;
}

static uint32_t read_code_unit(reader *in) {
  char digits[5] = "";
  for (int i = 0; i < 4; i++) {
    if (!*in->at || !strchr("0123456789abcdefABCDEF", *in->at)) return reject(in, "a digit"), 0;
    digits[i] = *in->at++;
  }
  return strtoul(digits, NULL, 16);
}

/* Writes the character after a "\u" as UTF-8, which is always shorter than its escape. */
static char *unescape_unicode(reader *in, char *out) {
  uint32_t code = read_code_unit(in);
  if (code >> 10 == 0xD800 >> 10 && !strncmp(in->at, "\\u", 2)) {
    in->at += 2;
    code = 0x10000 + ((code & 0x3FF) << 10 | (read_code_unit(in) & 0x3FF));
  }
  if (in->expected) return out;
  /* A zero keeps its two-byte form, so that it neither ends the text nor matches any name. */
  int tail = code >= 0x10000 ? 3 : code >= 0x800 ? 2 : code >= 0x80 || !code;
  *out++ = (char)("\0\xC0\xE0\xF0"[tail] | code >> 6 * tail);
  while (tail--) *out++ = (char)(0x80 | (code >> 6 * tail & 0x3F));
  return out;
}

/* Decodes the string in its place. */
static const char *read_string(reader *in) {
  static const char ESCAPES[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
  require(in, "\"");
  char *start = in->at, *out = start;
  while (!in->expected && *in->at != '"') {
    const char *escape;
    if ((unsigned char)*in->at < ' ') reject(in, "the end of a string");
    else if (*in->at != '\\') *out++ = *in->at++;
    else if (in->at[1] == 'u') in->at += 2, out = unescape_unicode(in, out);
    else if (in->at[1] && (escape = strchr(ESCAPES, in->at[1])))
      in->at += 2, *out++ = MEANINGS[escape - ESCAPES];
    else reject(in, "an escape");
  }
  if (in->expected) return "";
  in->at++;
  *out = 0;
  return start;
}

static const char *read_key(reader *in) {
  const char *key = read_string(in);
  require(in, ":");
  return key;
}

static int32_t read_sizes(reader *in, int64_t *sizes, int32_t most) {
  int32_t count = 0;
  for (require(in, "["); has_item(in, count, ']'); count++) {
    in->at += strspn(in->at, " \t\r\n");
    size_t digits = strspn(in->at, "0123456789");
    if (count == most) return reject(in, "a shorter list"), 0;
    if (digits < 1 || digits > 18) return reject(in, "a size of at most 18 digits"), 0;
    sizes[count] = strtoll(in->at, &in->at, 10);
  }
  return count;
}

/* What docc writes in the metadata. Each is empty if the file lacks it. */
typedef struct {
  char checksum[24], model_id[40];
} file_notes;

static void read_notes(reader *in, file_notes *notes) {
  in->at += strspn(in->at, " \t\r\n");
  if (!strncmp(in->at, "null", 4)) {
    in->at += 4;
    return;
  }
  require(in, "{");
  for (int64_t count = 0; has_item(in, count, '}'); count++) {
    const char *key = read_key(in), *text = read_string(in);
    if (!strcmp(key, "docc_checksum")) snprintf(notes->checksum, sizeof notes->checksum, "%s", text);
    if (!strcmp(key, "docc_model_id")) snprintf(notes->model_id, sizeof notes->model_id, "%s", text);
  }
}

typedef struct {
  const char *name, *dtype;
  docc_tensor tensor; /* Without data. Its dtype is -1 if docc does not have it. */
  int64_t offsets[2]; /* From the end of the header. */
} file_entry;

static void read_entry(reader *in, file_entry *entry) {
  bool has_shape = false, has_offsets = false;
  require(in, "{");
  for (int64_t count = 0; has_item(in, count, '}'); count++) {
    const char *key = read_key(in);
    if (!strcmp(key, "dtype")) entry->dtype = read_string(in);
    else if (!strcmp(key, "data_offsets")) has_offsets = read_sizes(in, entry->offsets, 2) == 2;
    else if (!strcmp(key, "shape"))
      entry->tensor.rank = read_sizes(in, entry->tensor.shape, DOCC_MAX_RANK), has_shape = true;
    else reject(in, "dtype, shape or data_offsets");
  }
  if (!entry->dtype || !has_shape || !has_offsets) reject(in, "dtype, shape and two data_offsets");
  entry->tensor.dtype = -1;
  for (int32_t d = 0; d < DTYPE_COUNT && entry->dtype; d++)
    if (!strcmp(entry->dtype, DTYPES[d].in_safetensors)) entry->tensor.dtype = d;
}

typedef docc_status entry_visitor(void *context, const file_entry *entry, docc_error *error);

/* Shows `visit` each tensor. On success they all lie within the `data_bytes` after the header. */
static docc_status read_header(const char *file, char *header, int64_t header_bytes,
                               int64_t data_bytes, entry_visitor *visit, void *context,
                               file_notes *notes, docc_error *error) {
  reader in = {header, NULL};
  int64_t end = 0;
  require(&in, "{");
  for (int64_t count = 0; has_item(&in, count, '}'); count++) {
    file_entry entry = {.name = read_key(&in)};
    if (!strcmp(entry.name, "__metadata__")) {
      read_notes(&in, notes);
      continue;
    }
    read_entry(&in, &entry);
    if (in.expected) break;
    TRY(visit(context, &entry, error));
    int64_t bytes = entry.offsets[1] - entry.offsets[0];
    if (bytes != bytes_of(&entry.tensor))
      return fail(error, DOCC_ERROR_FILE, "%s: \"%s\" is %s, but has %" PRId64 " bytes", file,
                  entry.name, describe(&entry.tensor).text, bytes);
    if (entry.offsets[1] > end) end = entry.offsets[1];
  }
  if (in.at + strspn(in.at, " \t\r\n") != header + header_bytes) reject(&in, "the end");
  if (in.expected)
    return fail(error, DOCC_ERROR_FILE, "%s has a damaged header: expected %s at byte %td", file,
                in.expected, in.at - header + 8);
  if (end != data_bytes)
    return fail(error, DOCC_ERROR_FILE, "%s is %s: expected %" PRId64 " bytes, found %" PRId64,
                file, end > data_bytes ? "truncated" : "too long", 8 + header_bytes + end,
                8 + header_bytes + data_bytes);
  return DOCC_OK;
}
