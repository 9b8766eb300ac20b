/* Memory for one set of weights, which all of a user's processes share.

   A store is a file with no name in the folder for temporary files. So nobody can overwrite it, the
   system can drop the pages that are not in use, and it is gone once its last user is, however that
   ends. Each user of a store leaves a link to its descriptor, by which other processes find it:

     TMPDIR/docc-UID/KEY.PID.DESCRIPTOR -> /proc/PID/fd/DESCRIPTOR

   A small store is the process's own memory. So is any other where that folder cannot hold it. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>

#include "runtime.h"

enum { SMALLEST_SHARED_STORE = 4 << 20 };

typedef struct {
  char *data;
  int64_t bytes;
  bool is_filled;
  int file; /* -1 for the process's own memory. */
  pid_t linker;
  char link[PATH_MAX];
} store;

/* It follows the data. A link may be out of date and lead to any file, so this decides. */
typedef struct {
  uint64_t key, is_filled;
} store_label;

static bool has_label(int file, int64_t bytes, uint64_t key, bool must_be_filled) {
  store_label label;
  return pread(file, &label, sizeof label, bytes) == sizeof label && label.key == key &&
         (label.is_filled || !must_be_filled);
}

static bool write_label(const store *it, uint64_t key, bool is_filled) {
  store_label label = {key, is_filled};
  return pwrite(it->file, &label, sizeof label, it->bytes) == sizeof label;
}

static void wait_for_lock(int file, int kind) {
  while (flock(file, kind) && errno == EINTR) {
  }
}

/* Null unless it is this user's alone: whoever can plant a link chooses the weights. */
static DIR *open_links(char path[PATH_MAX]) {
  const char *chosen = secure_getenv("TMPDIR");
  snprintf(path, PATH_MAX, "%.3900s/docc-%u", chosen && *chosen ? chosen : "/var/tmp", geteuid());
  mkdir(path, 0700);
  struct stat about;
  int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (folder < 0) return NULL;
  bool is_own = !fstat(folder, &about) && about.st_uid == geteuid() && !(about.st_mode & 077);
  DIR *links = is_own ? fdopendir(folder) : NULL;
  if (!links) close(folder);
  return links;
}

/* The descriptor of a store with this key, or -1. Links of processes that have ended are removed. */
static int find_store(DIR *links, int64_t bytes, uint64_t key) {
  int found = -1;
  for (const struct dirent *link; (link = readdir(links));) {
    struct stat about;
    uint64_t its_key;
    int process, descriptor;
    if (sscanf(link->d_name, "%" SCNx64 ".%d.%d", &its_key, &process, &descriptor) != 3) continue;
    if (fstatat(dirfd(links), link->d_name, &about, 0)) {
      if (errno == ENOENT) unlinkat(dirfd(links), link->d_name, 0);
    } else if (found < 0 && its_key == key && S_ISREG(about.st_mode) && !about.st_nlink &&
               about.st_uid == geteuid() && about.st_size == bytes + (int64_t)sizeof(store_label)) {
      found = openat(dirfd(links), link->d_name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
      if (found >= 0 && !has_label(found, bytes, key, false)) close(found), found = -1;
    }
  }
  return found;
}

static void close_file(store *it) {
  if (*it->link && it->linker == getpid()) unlink(it->link);
  if (it->file >= 0) flock(it->file, LOCK_UN), close(it->file);
  it->file = -1, *it->link = 0;
}

/* Opens the file of another user of these weights, or else an empty one, which it locks. Processes
   that start together take turns here, so that one fills the store and the others wait for it. */
static void open_file(store *it, uint64_t key) {
  char folder[PATH_MAX], target[64];
  DIR *links = open_links(folder);
  if (!links) return;
  wait_for_lock(dirfd(links), LOCK_EX);
  it->is_filled = (it->file = find_store(links, it->bytes, key)) >= 0;
  if (!it->is_filled) {
    it->file = openat(dirfd(links), ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    /* With the room taken now, a full disk cannot fail a write to the mapping. */
    if (it->file >= 0 && (flock(it->file, LOCK_EX) || fallocate(it->file, 0, 0, it->bytes) ||
                          !write_label(it, key, false)))
      close_file(it);
  }
  if (it->file >= 0) {
    snprintf(target, sizeof target, "/proc/%d/fd/%d", it->linker = getpid(), it->file);
    snprintf(it->link, sizeof it->link, "%.4000s/%" PRIx64 ".%d.%d", folder, key, it->linker, it->file);
    if (symlink(target, it->link)) *it->link = 0;
  }
  flock(dirfd(links), LOCK_UN), closedir(links);
}

static bool is_worth_sharing(int64_t bytes) { return bytes >= SMALLEST_SHARED_STORE; }

/* Unless it comes filled, the caller fills it and then calls `seal_store`. */
static docc_status open_store(store *it, int64_t bytes, uint64_t key, docc_error *error) {
  *it = (store){.bytes = bytes ? bytes : 1, .file = -1};
  if (is_worth_sharing(bytes)) open_file(it, key);
  if (it->is_filled) {
    wait_for_lock(it->file, LOCK_SH);
    if (!has_label(it->file, it->bytes, key, true)) close_file(it); /* Its maker has failed. */
  }
  if (it->file >= 0) {
    int access = it->is_filled ? PROT_READ : PROT_READ | PROT_WRITE;
    it->data = mmap(NULL, it->bytes, access, MAP_SHARED, it->file, 0);
    if (it->data != MAP_FAILED) return madvise(it->data, it->bytes, MADV_HUGEPAGE), DOCC_OK;
    close_file(it);
  }
  it->is_filled = false;
  return (it->data = host_allocate(it->bytes)) ? DOCC_OK : no_memory(bytes, "cpu", error);
}

static void seal_store(store *it, uint64_t key) {
  if (it->file < 0 || it->is_filled) return;
  mprotect(it->data, it->bytes, PROT_READ);
  write_label(it, key, true);
  flock(it->file, LOCK_UN);
}

/* From `start`, which begins a page, the bytes leave this process's memory until they are read. */
static void put_aside(const store *it, int64_t start) {
  if (it->file >= 0 && start < it->bytes) madvise(it->data + start, it->bytes - start, MADV_DONTNEED);
}

static void close_store(store *it) {
  if (!it->data) return;
  if (it->file < 0) host_free(it->data, it->bytes);
  else munmap(it->data, it->bytes);
  close_file(it);
}
