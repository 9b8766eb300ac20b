/* docc_device.h for two pretend devices. Their memory can be touched only while one is entered. */
#include <assert.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "docc_device.h"

enum { ARENA = 64 << 20, HEADER = 64 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char *arena;
static int64_t used, entered;
static _Thread_local int32_t current = -1;
DOCC_EXPORT int64_t toy_live_blocks, toy_copies;

static bool is_on_device(const void *address) {
  return (const char *)address >= arena && (const char *)address < arena + ARENA;
}

const char *docc_device_error(void) { return "the toy is full"; }
const char *docc_device_kind(void) { return "toy"; }
int32_t docc_device_dlpack_type(void) { return 12; /* kDLExtDev */ }
int32_t docc_device_count(int32_t *count) { return *count = 2, 0; }

int32_t docc_device_enter(int32_t index, int32_t *previous) {
  pthread_mutex_lock(&mutex);
  if (!arena) arena = mmap(NULL, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (!entered++) mprotect(arena, ARENA, PROT_READ | PROT_WRITE);
  pthread_mutex_unlock(&mutex);
  *previous = current, current = index;
  return 0;
}

void docc_device_leave(int32_t previous) {
  pthread_mutex_lock(&mutex);
  if (!--entered) mprotect(arena, ARENA, PROT_NONE);
  pthread_mutex_unlock(&mutex);
  current = previous;
}

int32_t docc_device_allocate(int64_t bytes, void **memory) {
  assert(current >= 0 && bytes > 0);
  if (bytes > ARENA) return DOCC_DEVICE_FULL;
  int64_t room = HEADER + (bytes + 63) / 64 * 64;
  int64_t start = __atomic_fetch_add(&used, room, __ATOMIC_RELAXED);
  assert(start + room <= ARENA);
  arena[start] = (char)current;
  *memory = arena + start + HEADER;
  __atomic_add_fetch(&toy_live_blocks, 1, __ATOMIC_RELAXED);
  return 0;
}

void docc_device_free(void *memory, int64_t bytes) {
  assert(is_on_device(memory) && ((char *)memory)[-HEADER] == current);
  memset((char *)memory - HEADER, 0xFF, HEADER + bytes);
  __atomic_sub_fetch(&toy_live_blocks, 1, __ATOMIC_RELAXED);
}

static int32_t copy(void *to, const void *from, int64_t bytes) {
  assert(current >= 0 && bytes > 0 && is_on_device(to) != is_on_device(from));
  __atomic_add_fetch(&toy_copies, 1, __ATOMIC_RELAXED);
  return memcpy(to, from, bytes), 0;
}

int32_t docc_device_copy_in(void *to, const void *from, int64_t bytes) {
  return assert(is_on_device(to)), copy(to, from, bytes);
}

int32_t docc_device_copy_out(void *to, const void *from, int64_t bytes) {
  return assert(is_on_device(from)), copy(to, from, bytes);
}

int32_t docc_device_finish(const docc_call *call) {
  assert(current >= 0 && is_on_device(call->workspace));
  return 0;
}

/* Any work takes one second by this clock. */
int32_t docc_device_time(int32_t (*work)(void *), void *context, double *seconds) {
  return *seconds = 1, work(context);
}
