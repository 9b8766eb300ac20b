/* Runs a model that docc has exported. For C99 and C++; link with -ldl.

   Loading a model runs its native code, so load only what you would also execute.

   A function that gives a status other than DOCC_OK has changed nothing, and has described the
   cause in `error`, which may be null. Any number of threads may use one module at once, except
   for `docc_move` and `docc_free`. Names that end in an underscore are private. */
#ifndef DOCC_H
#define DOCC_H

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DOCC_ABI_VERSION 1    /* Of the structures below. */
#define DOCC_FORMAT_VERSION 1 /* Of the folder. */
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

typedef struct docc_instance docc_instance;

/* The ABI: each library exports one of these as `docc_exported`. The functions after it are the
   easier way to use it, and say what its entries do. */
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

typedef struct docc_module {
  const docc_api *api;
  docc_instance *instance;
  char folder[4096];
} docc_module;

/* `path` is an exported folder, or one library in it. `device` is "cpu", "cuda", "cuda:1"... */
static inline docc_status docc_load(const char *path, const char *device, docc_module **module,
                                    docc_error *error);

/* Moves the module and its current weights to another device that was exported. */
static inline docc_status docc_move(docc_module *module, const char *device, docc_error *error);

/* A copy of `tensor` on the host, or on any device for which `module` was exported. */
static inline docc_status docc_copy(const docc_module *module, const docc_tensor *tensor,
                                    const char *device, docc_tensor *copy, docc_error *error);

static inline void docc_free(docc_module *module) {
  if (module && module->instance) module->api->destroy(module->instance);
  free(module);
}

static inline const docc_interface *docc_describe(const docc_module *module) {
  return module->api->model;
}

static inline const char *docc_device_of(const docc_module *module) {
  return module->api->device(module->instance);
}

/* Sets how many threads a call may use, if `count` is positive, and gives that number. */
static inline int64_t docc_thread_count(docc_module *module, int64_t count) {
  return module->api->threads(module->instance, count);
}

/* Fills `outputs` with new tensors on the module's device. Each is valid until you release it. */
static inline docc_status docc_forward(const docc_module *module, const docc_tensor *inputs,
                                       int64_t input_count, docc_tensor *outputs,
                                       int64_t output_count, docc_error *error) {
  return module->api->forward(module->instance, inputs, input_count, outputs, output_count, error);
}

static inline void docc_release(docc_tensor *tensor) {
  if (tensor->release) tensor->release(tensor->owner);
  memset(tensor, 0, sizeof *tensor);
}

/* These three replace all weights at once: by a safetensors file, by the contents of one, or by
   tensors on the host. They keep no pointer. Calls in progress finish with the old weights. */
static inline docc_status docc_load_params(docc_module *module, const char *path,
                                           docc_error *error) {
  return module->api->load_file(module->instance, path, error);
}

static inline docc_status docc_load_params_from_memory(docc_module *module, const void *bytes,
                                                       int64_t length, docc_error *error) {
  return module->api->load_memory(module->instance, bytes, length, error);
}

static inline docc_status docc_set_params(docc_module *module, const char *const *names,
                                          const docc_tensor *values, int64_t count,
                                          docc_error *error) {
  return module->api->set_params(module->instance, names, values, count, error);
}

/* The rest finds a folder's library for a device. All other work is done in that library. */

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

/* Just past the JSON string that starts at `at`, or at the end of the text. */
static inline const char *docc_past_string_(const char *at) {
  for (at++; *at && *at != '"'; at++) at += at[0] == '\\' && at[1];
  return at + (*at == '"');
}

/* Copies the value of the next `key` and moves past it. The format never makes a key of a user's
   text, and the values read here have no escapes, so nothing more of JSON is needed. */
static inline int docc_next_(const char **at, const char *key, char value[128]) {
  for (const char *start; (start = strchr(*at, '"'));) {
    *at = docc_past_string_(start);
    if ((size_t)(*at - start) != strlen(key) + 2 || strncmp(start + 1, key, strlen(key))) continue;
    const char *next = *at + strspn(*at, " \t\r\n");
    if (*next != ':') continue;
    next += strspn(next, ": \t\r\n");
    next += *next == '"';
    size_t length = strcspn(next, "\",} \t\r\n");
    snprintf(value, 128, "%.*s", (int)length, next);
    return 1;
  }
  return 0;
}

static inline int docc_is_whole_json_(const char *at) {
  long depth = 0;
  for (; *at; at = *at == '"' ? docc_past_string_(at) : at + 1) {
    depth += *at == '{';
    if (*at == '}' && !--depth) return !at[1 + strspn(at + 1, " \t\r\n")];
  }
  return 0;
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

static inline docc_status docc_read_manifest_(const char *folder, char **text, docc_error *error) {
  char path[4352], version[128] = "none";
  struct stat about;
  FILE *file = NULL;
  snprintf(path, sizeof path, "%s/manifest.json", folder);
  docc_status status = docc_open_file_(path, &file, &about, error);
  if (status) return status;
  int fits = about.st_size <= DOCC_MAX_HEADER_BYTES;
  if (fits && (*text = (char *)malloc((size_t)about.st_size + 1)))
    (*text)[fread(*text, 1, (size_t)about.st_size, file)] = 0;
  fclose(file);
  if (!fits)
    return docc_fail_(error, DOCC_ERROR_FILE, "%s has %lld bytes, and the limit is %d", path,
                      (long long)about.st_size, DOCC_MAX_HEADER_BYTES);
  if (!*text) return docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to read %s", path);
  if (!docc_is_whole_json_(*text))
    return docc_fail_(error, DOCC_ERROR_FILE, "%s is truncated or is not JSON", path);
  const char *at = *text;
  docc_next_(&at, "format_version", version);
  if (strtol(version, NULL, 10) == DOCC_FORMAT_VERSION) return DOCC_OK;
  return docc_fail_(error, DOCC_ERROR_FILE,
                    "%s has format version %s, but this docc.h reads version %d. Build with the "
                    "headers that came with the model.", path, version, DOCC_FORMAT_VERSION);
}

static inline docc_status docc_open_library_(const char *folder, const char *name,
                                             const char *model_id, const docc_api **api,
                                             docc_error *error) {
  char path[4608];
  struct stat about;
  FILE *file = NULL;
  snprintf(path, sizeof path, "%s/%s", folder, name);
  if (strchr(name, '/'))
    return docc_fail_(error, DOCC_ERROR_FILE, "the library %s is not in %s", name, folder);
  docc_status status = docc_open_file_(path, &file, &about, error);
  if (status) return status;

  /* dlopen crashes on a truncated file. An ELF header says where the table at the end lies. */
  struct { char start[40]; uint64_t table; char middle[10]; uint16_t entry, entries, last; } elf;
  int is_elf = fread(&elf, sizeof elf, 1, file) && !memcmp(elf.start, "\177ELF", 4);
  fclose(file);
  uint64_t needed = is_elf ? elf.table + (uint64_t)elf.entry * elf.entries : 0;
  if (!is_elf) return docc_fail_(error, DOCC_ERROR_FILE, "%s is truncated or no library", path);
  if (needed > (uint64_t)about.st_size)
    return docc_fail_(error, DOCC_ERROR_FILE, "%s is truncated: expected %llu bytes, found %lld",
                      path, (unsigned long long)needed, (long long)about.st_size);

  /* For a path that it has seen, dlopen gives the old library even after a new export. So each
     file gets a spelling of its own. None is ever closed: its threads may outlive the module. */
  char spelling[2 * 64 + 1] = "";
  for (uint64_t bits = about.st_ino; bits; bits >>= 1) strcat(spelling, bits & 1 ? "./" : "/");
  snprintf(path, sizeof path, "%s/%s%s", folder, spelling, name);
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return docc_fail_(error, DOCC_ERROR_DEVICE,
                      "cannot load %s/%s. It is for another family of CPUs, or needs a library "
                      "that this machine lacks: %s", folder, name, dlerror());
  *api = (const docc_api *)dlsym(library, "docc_exported");
  if (!*api || (*api)->abi_version != DOCC_ABI_VERSION)
    return docc_fail_(error, DOCC_ERROR_FILE, "%s/%s has ABI version %lld, but expected %d", folder,
                      name, *api ? (long long)(*api)->abi_version : 0, DOCC_ABI_VERSION);
  if (strcmp((*api)->model->model_id, model_id))
    return docc_fail_(error, DOCC_ERROR_FILE, "%s/%s belongs to model %s, but expected %s", folder,
                      name, (*api)->model->model_id, model_id);
  if ((*api)->unsupported())
    return docc_fail_(error, DOCC_ERROR_DEVICE,
                      "%s/%s needs %s, which this machine lacks. Export for its hardware.", folder,
                      name, (*api)->unsupported());
  return DOCC_OK;
}

/* The first library for `device` that this machine can run, or else the one called `only`. */
static inline docc_status docc_find_(const char *folder, const char *only, const char *device,
                                     const docc_api **api, docc_error *error) {
  char *manifest = NULL, id[128] = "", kind[128], name[128], others[512] = "";
  docc_status status = docc_read_manifest_(folder, &manifest, error);
  const char *ids = manifest, *kinds = manifest, *names = manifest;
  int tried = status != DOCC_OK, searching = !tried && docc_next_(&ids, "model_id", id);
  while (searching && docc_next_(&kinds, "device", kind) && docc_next_(&names, "file", name)) {
    if (docc_same_kind_(kind, device) && (!only || !strcmp(only, name))) {
      status = docc_open_library_(folder, name, id, api, error);
      tried = 1, searching = status == DOCC_ERROR_DEVICE;
    }
    size_t used = strlen(others);
    if (used < 200) sprintf(others + used, "%s%s for \"%s\"", used ? ", " : "", name, kind);
  }
  free(manifest);
  if (tried) return status;
  if (!*others) return docc_fail_(error, DOCC_ERROR_FILE, "%s/manifest.json is incomplete", folder);
  return docc_fail_(error, DOCC_ERROR_DEVICE,
                    "%s was not exported for \"%s\": the folder has %s. Choose one of those "
                    "devices, or export again with a target for \"%s\".",
                    only ? only : folder, device, others, device);
}

static inline docc_status docc_load(const char *path, const char *device, docc_module **module,
                                    docc_error *error) {
  char here[4096] = "", weights[4352], *only = NULL;
  struct stat about;
  *module = NULL;
  device = device ? device : "cpu";
  if (stat(path, &about) || (*path != '/' && !getcwd(here, sizeof here)))
    return docc_fail_(error, DOCC_ERROR_FILE, "cannot read %s: %s", path, strerror(errno));
  if (strlen(here) + strlen(path) + 2 > sizeof(*module)->folder)
    return docc_fail_(error, DOCC_ERROR_FILE, "the path is too long: %s", path);
  docc_module *loaded = (docc_module *)calloc(1, sizeof *loaded);
  if (!loaded) return docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to load %s", path);
  strcat(strcat(strcpy(loaded->folder, here), *here ? "/" : ""), path);
  if (!S_ISDIR(about.st_mode) && (only = strrchr(loaded->folder, '/'))) *only++ = 0;
  snprintf(weights, sizeof weights, "%s/weights.safetensors", loaded->folder);

  docc_status status = docc_find_(loaded->folder, only, device, &loaded->api, error);
  if (!status) status = loaded->api->create(device, &loaded->instance, error);
  if (!status) status = docc_load_params(loaded, weights, error);
  if (status) docc_free(loaded);
  else *module = loaded;
  return status;
}

static inline docc_status docc_api_for_(const docc_module *module, const char *device,
                                        const docc_api **api, docc_error *error) {
  *api = module->api;
  if (docc_same_kind_(device, docc_device_of(module))) return DOCC_OK;
  docc_status status = docc_find_(module->folder, NULL, device, api, error);
  if (status || !strcmp((*api)->model->model_id, module->api->model->model_id)) return status;
  return docc_fail_(error, DOCC_ERROR_FILE, "%s holds another model by now", module->folder);
}

static inline docc_status docc_move(docc_module *module, const char *device, docc_error *error) {
  const docc_interface *model = docc_describe(module);
  const docc_api *api = NULL;
  docc_instance *moved = NULL;
  docc_status status = docc_api_for_(module, device, &api, error);
  if (!status) status = api->create(device, &moved, error);
  if (status) return status;
  if (!strcmp(api->device(moved), docc_device_of(module))) return api->destroy(moved), DOCC_OK;

  size_t count = (size_t)model->param_count;
  docc_tensor *values = (docc_tensor *)calloc(count + 1, sizeof *values);
  const char **names = (const char **)calloc(count + 1, sizeof *names);
  for (size_t i = 0; names && i < count; i++) names[i] = model->params[i].name;
  status = values && names ? module->api->get_params(module->instance, values, error)
                           : docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to move the model");
  if (!status) status = api->set_params(moved, names, values, model->param_count, error);
  for (size_t i = 0; values && i < count; i++) docc_release(&values[i]);
  free(values), free(names);
  if (status) return api->destroy(moved), status;
  module->api->destroy(module->instance);
  module->api = api, module->instance = moved;
  return DOCC_OK;
}

/* `from` and `to` serve the two devices. Between two kinds, the way leads through the host. */
static inline docc_status docc_copy_between_(const docc_api *from, const docc_api *to,
                                             const docc_tensor *tensor, const char *device,
                                             docc_tensor *copy, docc_error *error) {
  if (!from || !to || from == to) return (from ? from : to)->copy(tensor, device, copy, error);
  docc_tensor between;
  docc_status status = from->copy(tensor, "cpu", &between, error);
  if (status) return status;
  status = to->copy(&between, device, copy, error);
  docc_release(&between);
  return status;
}

static inline docc_status docc_copy(const docc_module *module, const docc_tensor *tensor,
                                    const char *device, docc_tensor *copy, docc_error *error) {
  const docc_api *from = NULL, *to = NULL;
  docc_status status = DOCC_OK;
  if (tensor->device && !docc_same_kind_(tensor->device, "cpu"))
    status = docc_api_for_(module, tensor->device, &from, error);
  if (!status && !docc_same_kind_(device, "cpu"))
    status = docc_api_for_(module, device, &to, error);
  if (status) return status;
  return docc_copy_between_(from, from || to ? to : module->api, tensor, device, copy, error);
}

#endif
