/* Memory on the host and on devices, copies between them, and pools that spare calls allocating. */
#include <sys/mman.h>

#include "runtime.h"

/* One lock serves the library, and is held only to move a few pointers. It is held across a fork,
   so that the child does not inherit it from a thread that it lacks. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Asking the system would cost a small model's call a tenth of its time. */
static pid_t process;
static pid_t own_process(void) { return process; }
static void start_child(void) { process = getpid(), unlock(); }

__attribute__((constructor)) static void survive_forks(void) {
  process = getpid();
  pthread_atfork(lock, unlock, start_child);
}

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

static int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

/* Kernels stream through weights and workspace, and on small pages they would wait for the TLB.
   A mapping also goes back to the system at once, which freed heap memory may never do. */
static void *host_allocate(int64_t bytes) {
  void *memory;
  if (bytes < HUGE_PAGE) return posix_memalign(&memory, ALIGNMENT, bytes) ? NULL : memory;
  bytes = round_up(bytes, getpagesize());
  int access = PROT_READ | PROT_WRITE;
  memory = mmap(NULL, bytes + HUGE_PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  size_t before = -(uintptr_t)memory % HUGE_PAGE;
  char *aligned = (char *)memory + before;
  if (before) munmap(memory, before);
  munmap(aligned + bytes, HUGE_PAGE - before);
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return aligned;
}

static void host_free(void *memory, int64_t bytes) {
  if (bytes < HUGE_PAGE) free(memory);
  else munmap(memory, bytes);
}

static docc_status no_memory(int64_t bytes, const char *where, docc_error *error) {
  return fail(error, DOCC_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes on %s", bytes, where);
}

/* For what the functions of docc_kernel.h and docc_device.h give. */
static docc_status status_of(int32_t code, docc_error *error) {
  switch (code) {
    case 0: return DOCC_OK;
    case DOCC_OUT_OF_RANGE: return fail(error, DOCC_ERROR_INDEX, "index out of range in compiled code");
    case DOCC_DIVISION_BY_ZERO:
      return fail(error, DOCC_ERROR_DIVISION, "ZeroDivisionError: integer division by zero in "
                  "compiled code");
    case DOCC_EXTERN_FAILED: return fail(error, DOCC_ERROR_DEVICE, "an operator outside docc failed");
    case DOCC_DEVICE_FULL: return fail(error, DOCC_ERROR_MEMORY, "%s", docc_device_error());
    default: return fail(error, DOCC_ERROR_DEVICE, "%s", docc_device_error());
  }
}

/* The host, or one device of this library's kind. For a CPU library they are the same. */
typedef struct {
  bool is_host;
  int32_t index;
  char name[64];
} place;

static const place HOST = {true, 0, "cpu"};

/* Reads "kind" or "kind:index". False if it is neither the host nor of this library's kind. */
static bool parse_place(const char *device, place *where) {
  device = device ? device : "cpu";
  const char *index = device + strcspn(device, ":");
  size_t digits = *index ? strspn(index + 1, "0123456789") : 0;
  if (*index && (digits < 1 || digits > 6 || index[1 + digits])) return false;
  *where = (place){docc_same_kind_(device, "cpu"), *index ? atoi(index + 1) : 0, "cpu"};
  if (where->is_host) return where->index == 0;
  snprintf(where->name, sizeof where->name, "%s:%d", docc_device_kind(), where->index);
  return docc_same_kind_(device, docc_device_kind());
}

static docc_status find_place(const char *device, place *where, docc_error *error) {
  if (!parse_place(device, where))
    return fail(error, DOCC_ERROR_DEVICE, "expected a device such as \"%s\" or \"%s:0\", but got "
                "\"%s\"", docc_device_kind(), docc_device_kind(), device);
  int32_t count = 1;
  if (!where->is_host) TRY(status_of(docc_device_count(&count), error));
  if (where->index < count) return DOCC_OK;
  return fail(error, DOCC_ERROR_DEVICE, "there is no device \"%s\": this machine has %d",
              where->name, count);
}

static docc_status enter(const place *where, int32_t *previous, docc_error *error) {
  return status_of(docc_device_enter(where->index, previous), error);
}

typedef struct block {
  place where;
  char *data;
  int64_t bytes;
  struct pool *home; /* Where it goes when it is released, if anywhere. */
  struct block *next;
} block;

static docc_status new_block(const place *where, int64_t bytes, block **made, docc_error *error) {
  block *fresh = bytes < 0 || bytes > MAX_BYTES ? NULL : malloc(sizeof *fresh);
  if (!fresh) return no_memory(bytes, where->name, error);
  *fresh = (block){.where = *where, .bytes = bytes ? bytes : 1};
  docc_status status;
  int32_t previous;
  void *data = NULL;
  if (where->is_host) {
    status = (data = host_allocate(fresh->bytes)) ? DOCC_OK : no_memory(bytes, "cpu", error);
  } else if (!(status = enter(where, &previous, error))) {
    status = status_of(docc_device_allocate(fresh->bytes, &data), error);
    docc_device_leave(previous);
  }
  fresh->data = data;
  if (status) free(fresh);
  else *made = fresh;
  return status;
}

/* On the host. Its whole pages take no memory until they are written, and then only small pages. */
static docc_status new_zeros(int64_t bytes, block **made, docc_error *error) {
  TRY(new_block(&HOST, bytes, made, error));
  char *data = (*made)->data;
  int64_t page = getpagesize(), head = -(uintptr_t)data % page;
  if (head > bytes) head = bytes;
  int64_t whole = (bytes - head) / page * page;
  if (bytes >= HUGE_PAGE) madvise(data, bytes, MADV_NOHUGEPAGE);
  if (madvise(data + head, whole, MADV_DONTNEED)) whole = 0; /* It is locked in memory. */
  memset(data, 0, head), memset(data + head + whole, 0, bytes - head - whole);
  return DOCC_OK;
}

static void free_block(block *old) {
  int32_t previous;
  if (!old) return;
  if (old->where.is_host) {
    host_free(old->data, old->bytes);
  } else if (!enter(&old->where, &previous, NULL)) {
    docc_device_free(old->data, old->bytes);
    docc_device_leave(previous);
  }
  free(old);
}

/* Idle blocks for one purpose. A pool lasts until it is closed and all its blocks are back. */
typedef struct pool {
  block *idle;
  int64_t room, users;
} pool;

static pool *new_pool(int64_t room) {
  pool *fresh = malloc(sizeof *fresh);
  if (fresh) *fresh = (pool){NULL, room, 1};
  return fresh;
}

/* Frees the blocks that are idle. */
static void drain_pool(pool *it) {
  lock();
  block *idle = it->idle;
  for (it->idle = NULL; idle;) {
    block *next = idle->next;
    it->room++;
    unlock(), free_block(idle), lock();
    idle = next;
  }
  unlock();
}

static void close_pool(pool *old) {
  if (!old) return;
  lock();
  old->room = INT64_MIN;
  unlock();
  drain_pool(old);
  lock();
  bool last = !--old->users;
  unlock();
  if (last) free(old);
}

/* A block of `least` to `most` bytes. An idle one that does not fit is given up for the new one, so
   that changing sizes leave no trail. */
static docc_status take(pool *from, const place *where, int64_t least, int64_t most, block **taken,
                        docc_error *error) {
  lock();
  block *idle = from->idle;
  if (idle) from->idle = idle->next, from->room++;
  unlock();
  if (!idle || idle->bytes < least || idle->bytes > most) {
    /* Sizes that creep up, as a key-value cache does, should not allocate on every call. */
    int64_t spare = idle && least > idle->bytes && least < 2 * idle->bytes ? least / 8 : 0;
    free_block(idle);
    TRY(new_block(where, least + spare, &idle, error));
  }
  lock();
  from->users++;
  unlock();
  idle->home = from;
  *taken = idle;
  return DOCC_OK;
}

static void release_block(void *owner) {
  block *old = owner;
  pool *home = old ? old->home : NULL;
  if (home) {
    lock();
    if (home->room > 0) old->next = home->idle, home->idle = old, home->room--, old = NULL;
    bool last = !--home->users;
    unlock();
    if (last) free(home);
  }
  free_block(old);
}

static void hand_over(block *memory, docc_tensor *to) {
  to->data = memory->data, to->device = memory->where.name;
  to->release = release_block, to->owner = memory;
}

/* At least one of the places is the host. */
static docc_status transfer(const place *to, void *target, const place *from, const void *source,
                            int64_t bytes, docc_error *error) {
  if (!bytes) return DOCC_OK;
  if (to->is_host && from->is_host) return memcpy(target, source, bytes), DOCC_OK;
  int32_t previous;
  TRY(enter(to->is_host ? from : to, &previous, error));
  int32_t code = (to->is_host ? docc_device_copy_out : docc_device_copy_in)(target, source, bytes);
  docc_status status = status_of(code, error);
  docc_device_leave(previous);
  return status;
}

#define new_copy(to, from, source, bytes, made, error) \
  new_copy_with_room(to, from, source, bytes, bytes, made, error)

/* Between two devices the way leads through the host. */
static docc_status new_copy_with_room(const place *to, const place *from, const void *source,
                                      int64_t bytes, int64_t room, block **made, docc_error *error) {
  block *memory = NULL, *between = NULL;
  docc_status status = new_block(to, room, &memory, error);
  if (!status && !from->is_host && !to->is_host &&
      !(status = new_copy(&HOST, from, source, bytes, &between, error)))
    from = &HOST, source = between->data;
  if (!status) status = transfer(to, memory->data, from, source, bytes, error);
  free_block(between);
  if (status) free_block(memory);
  else *made = memory;
  return status;
}

/* A token's id goes to the device on each step, where allocating is slow and freeing waits for all
   work. So the first devices each keep a few small blocks. */
enum { SMALL_COPY = 256, POOLED_DEVICES = 64 };
static pool small_copies[POOLED_DEVICES] = {[0 ... POOLED_DEVICES - 1] = {.room = 4, .users = 1}};

static docc_status new_input(const place *to, const place *from, const void *source, int64_t bytes,
                             block **made, docc_error *error) {
  if (to->is_host || !from->is_host || bytes > SMALL_COPY || to->index >= POOLED_DEVICES)
    return new_copy(to, from, source, bytes, made, error);
  TRY(take(&small_copies[to->index], to, SMALL_COPY, SMALL_COPY, made, error));
  docc_status status = transfer(to, (*made)->data, from, source, bytes, error);
  if (status) release_block(*made);
  return status;
}

static docc_status copy_tensor(const docc_tensor *tensor, const char *device, docc_tensor *copy,
                               docc_error *error) {
  place from, to;
  block *memory;
  TRY(find_place(tensor->device, &from, error));
  TRY(find_place(device, &to, error));
  int64_t bytes = bytes_of(tensor);
  if (bytes < 0 || (bytes && !tensor->data))
    return fail(error, DOCC_ERROR_INPUT, "cannot copy %s at %p", describe(tensor).text,
                tensor->data);
  TRY(new_input(&to, &from, tensor->data, bytes, &memory, error));
  *copy = *tensor;
  hand_over(memory, copy);
  return DOCC_OK;
}
