/* The stand-in's memory, and the checks on each access of a kernel.

   Device memory is mapped only while the device works, so host code that touches it crashes. */
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "docc_emulator.h"

DOCC_EMULATED docc_emulator_panel docc_panel;

/* Codes that both vendors use. */
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NO_BINARY = 209, NOT_FOUND = 500, NOT_READY = 600 };
enum { KERNEL_FAILED = 719, NOT_WHILE_CAPTURING = 900, CAPTURE_SPOILT = 901 };
enum { DEVICES = 2, HOST = -1, MOST_ALLOCATIONS = 1 << 16, GAP = 256, BANK = 4, MOST_SHARED_BYTES = 48 << 10 };
#define DEVICE_BYTES ((size_t)4 << 30)

static _Thread_local char complaint[400];

static int refuse(int code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(complaint, sizeof complaint, format, arguments);
  va_end(arguments);
  return code;
}

typedef struct {
  char *start;
  size_t bytes;
  int device;
} region;

static bool holds(const region *region, const void *address, size_t bytes) {
  size_t offset = (const char *)address - region->start;
  return offset < region->bytes && bytes <= region->bytes - offset;
}

static char *arena;
static region allocations[MOST_ALLOCATIONS]; /* In the order of their addresses. */
static int allocation_count;

static int first_allocation_after(const void *address) {
  int low = 0, high = allocation_count;
  while (low < high) {
    int middle = (low + high) / 2;
    allocations[middle].start <= (const char *)address ? (low = middle + 1) : (high = middle);
  }
  return low;
}

static const region *allocation_of(const void *address, size_t bytes) {
  int after = first_allocation_after(address);
  return after && holds(&allocations[after - 1], address, bytes) ? &allocations[after - 1] : NULL;
}

static int add_allocation(region added) {
  if (allocation_count == MOST_ALLOCATIONS) return refuse(OUT_OF_MEMORY, "too many allocations");
  int at = first_allocation_after(added.start);
  memmove(&allocations[at + 1], &allocations[at], (allocation_count++ - at) * sizeof(region));
  allocations[at] = added;
  return 0;
}

static void open_device_memory(bool is_open) {
  if (arena) mprotect(arena, DEVICE_BYTES, is_open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

/* The first gap that is large enough. New memory reads as NaN. */
static int allocate_on(int device, void **memory, size_t bytes) {
  if (!arena) arena = mmap(NULL, DEVICE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (!bytes) return refuse(INVALID_VALUE, "an allocation of no bytes");
  size_t start = GAP;
  for (int n = first_allocation_after(arena); n < allocation_count && bytes < DEVICE_BYTES; n++) {
    size_t offset = allocations[n].start - arena;
    if (offset >= DEVICE_BYTES || offset >= start + bytes + GAP) break;
    start = (offset + allocations[n].bytes + 2 * GAP - 1) / GAP * GAP;
  }
  if (bytes > DEVICE_BYTES - start - 2 * GAP) return refuse(OUT_OF_MEMORY, "out of memory");
  open_device_memory(true);
  *memory = memset(arena + start, 0xff, bytes);
  open_device_memory(false);
  docc_panel.allocations++;
  return add_allocation((region){*memory, bytes, device});
}

static int free_allocation(void *memory) {
  const region *found = allocation_of(memory, 1);
  if (!found || found->start != memory) return refuse(INVALID_VALUE, "%p was not allocated", memory);
  int at = found - allocations;
  memmove(&allocations[at], &allocations[at + 1], (--allocation_count - at) * sizeof(region));
  docc_panel.allocations--;
  return 0;
}

/* Checks. An epoch is the time between two barriers of a block. Two threads that use one word of
   shared memory within an epoch race, unless both read: so no order of threads can hide a race. */

enum { SEVERAL = 0xffff, MOST_SHARED_ARRAYS = 64 };

typedef struct {
  const char *name;
  void (*function)(void);
  int arguments, threads, device, array_count;
  region arrays[MOST_SHARED_ARRAYS], constants;
} kernel;

typedef struct {
  uint64_t written, read;
  uint16_t writer, reader;
  uint8_t written_bytes; /* A bit for each. Threads may write different bytes of a word. */
} history;

static struct {
  const kernel *kernel;
  unsigned block, thread;
  uint64_t epoch, first_epoch, stretch; /* In a stretch, each lane of one warp runs once. */
  region stacks, recent;
  history words[MOST_SHARED_BYTES / BANK + MOST_SHARED_ARRAYS];
} running;

static _Noreturn void stop_kernel(const char *format, ...);

static void touch_shared(history *word, unsigned bytes, bool writes) {
  bool is_others = word->written == running.epoch && word->writer != running.thread;
  if (is_others && word->written_bytes & bytes)
    stop_kernel("races with the write of thread %d to shared memory", word->writer);
  if (writes) {
    if (word->read == running.epoch && word->reader != running.thread)
      stop_kernel("writes shared memory that another thread reads before the next barrier");
    word->written_bytes = bytes | (word->written == running.epoch ? word->written_bytes : 0);
    word->written = running.epoch, word->writer = is_others ? SEVERAL : running.thread;
  } else {
    if (word->written < running.first_epoch) stop_kernel("reads shared memory that nobody wrote");
    word->reader = word->read == running.epoch && word->reader != running.thread ? SEVERAL : running.thread;
    word->read = running.epoch;
  }
}

/* A real warp runs in step, so the n-th access of each lane from one place in the code is one
   request. Neighbouring lanes are served together, as many as ask for 128 bytes. */

enum { BANKS = 32, MOST_REQUESTS = 1 << 12 };

typedef struct {
  uint64_t stretch;
  const void *site;
  int number, owner, count;
  const char *words[BANKS];
} request;

/* One that is numbered -1 counts the accesses from its site. */
static request *request_of(const void *site, int number, int owner) {
  static request table[MOST_REQUESTS];
  for (size_t n = 0, start = (uintptr_t)site * 31 + number * 977; n < MOST_REQUESTS; n++) {
    request *found = &table[(start + n) % MOST_REQUESTS];
    bool is_taken = found->stretch == running.stretch;
    if (is_taken && (found->site != site || found->number != number)) continue;
    if (!is_taken || found->owner != owner) *found = (request){running.stretch, site, number, owner};
    return found;
  }
  stop_kernel("makes more requests to shared memory than the stand-in can compare");
}

static void count_conflicts(const void *site, const char *address, size_t bytes) {
  int words = (bytes + BANK - 1) / BANK;
  request *shared = request_of(site, request_of(site, -1, running.thread)->count++, running.thread * words / BANKS);
  bool waits = false;
  for (const char *word = address - (uintptr_t)address % BANK; words--; word += BANK) {
    const char **served = &shared->words[(uintptr_t)word / BANK % BANKS];
    waits |= *served && *served != word;
    *served = *served ?: word;
  }
  docc_panel.bank_conflicts += waits;
}

#define touch(...) touch_from(__builtin_return_address(0), __VA_ARGS__)

static void touch_from(const void *site, const void *address, size_t bytes, size_t alignment, bool writes) {
  if (!bytes || holds(&running.stacks, address, bytes)) return;
  if ((uintptr_t)address & (alignment - 1)) stop_kernel("makes a misaligned access of %zu bytes", bytes);
  if (holds(&running.recent, address, bytes)) return;
  history *words = running.words;
  for (const region *array = running.kernel->arrays; array->start; array++) {
    if (holds(array, address, bytes)) {
      size_t offset = (const char *)address - array->start;
      unsigned own = bytes < BANK ? ((1 << bytes) - 1) << offset % BANK : 0xf;
      for (size_t n = offset / BANK; n * BANK < offset + bytes; n++) touch_shared(&words[n], own, writes);
      if (docc_panel.counts_conflicts && site) count_conflicts(site, address, bytes);
      return;
    }
    words += (array->bytes + BANK - 1) / BANK;
  }
  const region *found = allocation_of(address, bytes);
  if (found && (found->device == running.kernel->device || found->device == HOST))
    running.recent = *found;
  else if (writes || !holds(&running.kernel->constants, address, bytes))
    stop_kernel("%s %zu bytes %s", writes ? "writes" : "reads", bytes,
                found ? "of another device" : "out of bounds");
}

/* What code calls that was compiled with -fsanitize=thread. */

#define HOOKS(bytes)                                                                                \
  DOCC_EMULATED void __tsan_read##bytes(void *address) { touch(address, bytes, bytes, false); }     \
  DOCC_EMULATED void __tsan_write##bytes(void *address) { touch(address, bytes, bytes, true); }     \
  DOCC_EMULATED void __tsan_unaligned_read##bytes(void *address) { touch(address, bytes, 1, false); } \
  DOCC_EMULATED void __tsan_unaligned_write##bytes(void *address) { touch(address, bytes, 1, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

DOCC_EMULATED void __tsan_read_range(void *address, size_t bytes) { touch(address, bytes, 1, false); }
DOCC_EMULATED void __tsan_write_range(void *address, size_t bytes) { touch(address, bytes, 1, true); }
DOCC_EMULATED void __tsan_init(void) {}
DOCC_EMULATED void __tsan_func_entry(void *caller) {}
DOCC_EMULATED void __tsan_func_exit(void) {}

DOCC_EMULATED void *__tsan_memset(void *target, int byte, size_t bytes) {
  touch(target, bytes, 1, true);
  return memset(target, byte, bytes);
}

DOCC_EMULATED void *__tsan_memmove(void *target, const void *source, size_t bytes) {
  touch(source, bytes, 1, false);
  touch(target, bytes, 1, true);
  return memmove(target, source, bytes);
}

DOCC_EMULATED void *__tsan_memcpy(void *target, const void *source, size_t bytes) {
  return __tsan_memmove(target, source, bytes);
}
