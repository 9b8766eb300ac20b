/* Reads an exported folder, and loads its library for a device. All of this is private.

   The libraries are read into memory and run from there, so the folder may change or go. */
#ifndef DOCC_FOLDER_H
#define DOCC_FOLDER_H

#include <dlfcn.h>
#include <unistd.h>

#include "docc_abi.h"

#define DOCC_MAX_LIBRARY_BYTES (1 << 30)

typedef struct docc_tables_ {
  const docc_api *api;
  const docc_session_api *sessions;
} docc_tables_;

typedef struct docc_library_ {
  char file[128], device[128];
  char *content; /* Null if it is missing or damaged, which is no error until it is needed. */
  size_t length;
  docc_status status;
  docc_error trouble;
  struct docc_library_ *next;
} docc_library_;

typedef struct docc_folder_ {
  long users;
  char path[4096], model_id[128];
  docc_library_ *libraries;
  int64_t max_length, stop_count, *stop_tokens; /* The last is null unless it is a generator's. */
} docc_folder_;

static inline void docc_drop_folder_(docc_folder_ *folder) {
  if (!folder || __atomic_sub_fetch(&folder->users, 1, __ATOMIC_ACQ_REL)) return;
  for (docc_library_ *next; folder->libraries; folder->libraries = next)
    next = folder->libraries->next, free(folder->libraries->content), free(folder->libraries);
  free(folder->stop_tokens), free(folder);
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

/* A zero follows the content. */
static inline docc_status docc_read_file_(const char *path, long limit, char **content,
                                          size_t *length, docc_error *error) {
  struct stat about;
  FILE *file = NULL;
  docc_status status = docc_open_file_(path, &file, &about, error);
  if (status) return status;
  if (about.st_size <= limit && (*content = (char *)malloc((size_t)about.st_size + 1)))
    (*content)[*length = fread(*content, 1, (size_t)about.st_size, file)] = 0;
  fclose(file);
  if (about.st_size > limit)
    return docc_fail_(error, DOCC_ERROR_FILE, "%s has %lld bytes, and the limit is %ld", path,
                      (long long)about.st_size, limit);
  return *content ? DOCC_OK : docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to read %s", path);
}

static inline docc_status docc_read_manifest_(const char *folder, char **text, docc_error *error) {
  char path[4352], version[128] = "none";
  size_t length;
  snprintf(path, sizeof path, "%s/manifest.json", folder);
  docc_status status = docc_read_file_(path, DOCC_MAX_HEADER_BYTES, text, &length, error);
  if (status) return status;
  if (!docc_is_whole_json_(*text))
    return docc_fail_(error, DOCC_ERROR_FILE, "%s is truncated or is not JSON", path);
  const char *at = *text;
  docc_next_(&at, "format_version", version);
  long number = strtol(version, NULL, 10);
  if (number >= 1 && number <= DOCC_FORMAT_VERSION) return DOCC_OK;
  return docc_fail_(error, DOCC_ERROR_FILE,
                    "%s has format version %s, but this docc.h reads versions up to %d. Build with "
                    "the headers that came with the model.", path, version, DOCC_FORMAT_VERSION);
}

/* The CRC-32 of zlib. */
static inline uint32_t docc_crc32_(const char *bytes, size_t length) {
  uint32_t table[256], crc = 0xFFFFFFFF;
  for (uint32_t n = 0; n < 256; n++) {
    table[n] = n;
    for (int bit = 0; bit < 8; bit++) table[n] = table[n] >> 1 ^ (table[n] & 1 ? 0xEDB88320 : 0);
  }
  for (size_t i = 0; i < length; i++) crc = table[(crc ^ (uint8_t)bytes[i]) & 0xFF] ^ crc >> 8;
  return ~crc;
}

/* dlopen crashes on a damaged file. `crc` is empty for an export of docc 0.1, which has none. */
static inline docc_status docc_check_library_(const char *path, const char *content, size_t length,
                                              const char *crc, docc_error *error) {
  /* An ELF header says where the table at the end lies. */
  struct { char start[40]; uint64_t table; char middle[10]; uint16_t entry, entries, last; } elf;
  if (length < sizeof elf || memcmp(content, "\177ELF", 4))
    return docc_fail_(error, DOCC_ERROR_FILE, "%s is truncated or no library", path);
  memcpy(&elf, content, sizeof elf);
  uint64_t needed = elf.table + (uint64_t)elf.entry * elf.entries;
  if (needed > length)
    return docc_fail_(error, DOCC_ERROR_FILE, "%s is truncated: expected %llu bytes, found %llu",
                      path, (unsigned long long)needed, (unsigned long long)length);
  if (!*crc || strtoul(crc, NULL, 16) == docc_crc32_(content, length)) return DOCC_OK;
  return docc_fail_(error, DOCC_ERROR_FILE, "%s is damaged or from another export: its checksum is "
                    "not the manifest's. Copy it again.", path);
}

static inline void docc_read_library_(const char *folder, const char *crc, docc_library_ *it) {
  char path[4352];
  snprintf(path, sizeof path, "%s/%s", folder, it->file);
  it->status = strchr(it->file, '/')
      ? docc_fail_(&it->trouble, DOCC_ERROR_FILE, "the library %s is not in %s", it->file, folder)
      : docc_read_file_(path, DOCC_MAX_LIBRARY_BYTES, &it->content, &it->length, &it->trouble);
  if (!it->status) it->status = docc_check_library_(path, it->content, it->length, crc, &it->trouble);
  if (it->status) free(it->content), it->content = NULL;
}

/* Leaves `folder` no generator unless the manifest has both of its settings. */
static inline docc_status docc_read_generator_(docc_folder_ *folder, const char *manifest,
                                               docc_error *error) {
  char value[128], *end;
  const char *at = manifest;
  if (!docc_next_(&at, "max_length", value)) return DOCC_OK;
  folder->max_length = strtoll(value, NULL, 10);
  at = manifest;
  if (!docc_next_(&at, "stop_tokens", value) || *value != '[') return DOCC_OK;
  if (!(folder->stop_tokens = (int64_t *)calloc(strcspn(at, "]"), sizeof(int64_t))))
    return docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to load %s", folder->path);
  for (;; at = end) {
    at += strspn(at, ":[, \t\r\n");
    int64_t token = strtoll(at, &end, 10);
    if (end == at) return DOCC_OK;
    folder->stop_tokens[folder->stop_count++] = token;
  }
}

/* `folder` has its path already. */
static inline docc_status docc_read_folder_(docc_folder_ *folder, docc_error *error) {
  char *manifest = NULL, device[128], file[128], crc[128] = "";
  docc_status status = docc_read_manifest_(folder->path, &manifest, error);
  const char *ids = manifest, *devices = manifest, *files = manifest, *crcs = manifest;
  docc_library_ **last = &folder->libraries;
  int reading = !status && docc_next_(&ids, "model_id", folder->model_id);
  while (reading && docc_next_(&devices, "device", device) && docc_next_(&files, "file", file)) {
    if (!(*last = (docc_library_ *)calloc(1, sizeof **last))) {
      status = docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to load %s", folder->path);
      break;
    }
    strcpy((*last)->file, file), strcpy((*last)->device, device);
    docc_next_(&crcs, "crc32", crc);
    docc_read_library_(folder->path, crc, *last);
    last = &(*last)->next;
  }
  if (!status) status = docc_read_generator_(folder, manifest, error);
  free(manifest);
  if (status || folder->libraries) return status;
  return docc_fail_(error, DOCC_ERROR_FILE, "%s/manifest.json is incomplete", folder->path);
}

/* The C library declares it only for programs that ask for GNU's extensions. */
extern int docc_memfd_(const char *name, unsigned flags) __asm__("memfd_create");

/* Null on failure, with `*reason` set. None is ever closed: its threads may outlive a module. */
static inline void *docc_dlopen_(const docc_library_ *library, const char **reason) {
  static struct docc_opened_ { struct docc_opened_ *next; void *handle; size_t length; } *all;
  struct docc_opened_ *it = __atomic_load_n(&all, __ATOMIC_ACQUIRE);
  for (; it; it = it->next)
    if (it->length == library->length && !memcmp(it + 1, library->content, it->length))
      return it->handle;

  struct stat about;
  void *handle = NULL;
  int file = docc_memfd_("docc", 1);
  if (file < 0 || write(file, library->content, library->length) != (ssize_t)library->length ||
      fstat(file, &about)) {
    *reason = strerror(errno);
  } else {
    /* dlopen gives the old library for a path that it has seen, and descriptors are reused. */
    char path[192] = "/proc/self/fd/";
    for (uint64_t bits = about.st_ino; bits; bits >>= 1) strcat(path, bits & 1 ? "./" : "/");
    sprintf(path + strlen(path), "%d", file);
    if (!(handle = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
      *reason = dlerror();
      if (!strncmp(*reason, path, strlen(path))) *reason += strlen(path) + strlen(": ");
    }
  }
  if (file >= 0) close(file);
  if (handle && (it = (struct docc_opened_ *)malloc(sizeof *it + library->length))) {
    it->next = NULL, it->handle = handle, it->length = library->length;
    memcpy(it + 1, library->content, library->length);
    while (!__atomic_compare_exchange_n(&all, &it->next, it, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
    }
  }
  return handle;
}

static inline docc_status docc_open_library_(const docc_folder_ *folder, const docc_library_ *library,
                                             docc_tables_ *tables, docc_error *error) {
  const char *path = folder->path, *name = library->file, *reason = "";
  if (library->status) return docc_fail_(error, library->status, "%s", library->trouble.text);
  void *handle = docc_dlopen_(library, &reason);
  if (!handle)
    return docc_fail_(error, DOCC_ERROR_DEVICE,
                      "cannot load %s/%s. It is for another family of CPUs, or needs a library "
                      "that this machine lacks: %s", path, name, reason);
  const docc_api *api = tables->api = (const docc_api *)dlsym(handle, "docc_exported");
  tables->sessions = (const docc_session_api *)dlsym(handle, "docc_exported_sessions");
  if (!api || api->abi_version != DOCC_ABI_VERSION)
    return docc_fail_(error, DOCC_ERROR_FILE, "%s/%s has ABI version %lld, but expected %d", path,
                      name, api ? (long long)api->abi_version : 0, DOCC_ABI_VERSION);
  if (strcmp(api->model->model_id, folder->model_id))
    return docc_fail_(error, DOCC_ERROR_FILE, "%s/%s belongs to model %s, but expected %s", path,
                      name, api->model->model_id, folder->model_id);
  if (api->unsupported())
    return docc_fail_(error, DOCC_ERROR_DEVICE,
                      "%s/%s needs %s, which this machine lacks. Export for its hardware.", path,
                      name, api->unsupported());
  return DOCC_OK;
}

/* The first library for `device` that this machine can run, or else the one called `only`. */
static inline docc_status docc_find_(const docc_folder_ *folder, const char *only,
                                     const char *device, docc_tables_ *tables, docc_error *error) {
  char others[512] = "";
  int tried = 0;
  for (const docc_library_ *it = folder->libraries; it; it = it->next) {
    if (docc_same_kind_(it->device, device) && (!only || !strcmp(only, it->file))) {
      docc_status status = docc_open_library_(folder, it, tables, error);
      if (status != DOCC_ERROR_DEVICE) return status;
      tried = 1;
    }
    size_t used = strlen(others);
    if (used < 200) sprintf(others + used, "%s%s for \"%s\"", used ? ", " : "", it->file, it->device);
  }
  if (tried) return DOCC_ERROR_DEVICE;
  return docc_fail_(error, DOCC_ERROR_DEVICE,
                    "%s was not exported for \"%s\": the folder has %s. Choose one of those "
                    "devices, or export again with a target for \"%s\".",
                    only ? only : folder->path, device, others, device);
}

#endif
