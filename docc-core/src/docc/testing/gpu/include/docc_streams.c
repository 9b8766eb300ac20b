/* The functions of docc_gpu_driver.h. The vendor's file exports them under their real names.

   Work is only queued, and is done when the host waits for it: code that forgets to wait sees no
   results. A kernel that fails leaves the device failed, as a real one does. */
#include <pthread.h>
#include <time.h>

typedef struct work {
  struct work *next;
  void *stream;
  int device;
  const kernel *kernel; /* Null for a copy, and for an event. */
  unsigned blocks, threads;
  void *target;
  const void *source;
  size_t bytes;
  double *time;
  int64_t words[]; /* A kernel's arguments, or the bytes of a copy from the host. */
} work;

typedef struct {
  work *first, **end;
} list;

typedef struct {
  list *capture;
} stream;

typedef struct {
  double time;
  void *stream;
} event;

static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static list queued = {NULL, &queued.first};
static char breakdown[sizeof complaint];
static bool has_started;

/* The vendor's file defines this: the thread's device, or -1. */
static int current_device(void);

static void unlock(int *code) { pthread_mutex_unlock(&driver_lock); }

static int admit(bool needs_device) {
  pthread_mutex_lock(&driver_lock);
  if (++docc_panel.calls == docc_panel.failing_call) return refuse(999, "a failure that the test asked for");
  if (needs_device && (!has_started || current_device() < 0)) return refuse(NO_CONTEXT, "no device is selected");
  return needs_device && *breakdown ? refuse(KERNEL_FAILED, "%s", breakdown) : 0;
}

/* Holds the lock until the function returns. */
#define ENTER(needs_device)                                           \
  __attribute__((cleanup(unlock))) int refusal = admit(needs_device); \
  if (refusal) return refusal
#define REQUIRE(condition, ...) \
  if (!(condition)) return refuse(INVALID_VALUE, __VA_ARGS__)
#define EXPORT_AS(function, name) DOCC_EMULATED extern __typeof__(function) name __attribute__((alias(#function)))

static void append(list *list, work *item) {
  item->next = NULL;
  *list->end = item, list->end = &item->next;
}

static work *new_work(void *stream, size_t bytes) {
  work *item = calloc(1, sizeof *item + bytes);
  item->stream = stream, item->device = current_device();
  return item;
}

static work *copy_of(const work *item) {
  size_t bytes = sizeof *item + item->kernel->arguments * sizeof(int64_t);
  return memcpy(malloc(bytes), item, bytes);
}

static void perform(const work *item) {
  if (item->kernel) {
    int64_t arguments[MOST_ARGUMENTS] = {0};
    memcpy(arguments, item->words, item->kernel->arguments * sizeof(int64_t));
    if (run_grid(item->kernel, item->blocks, item->threads, arguments)) strcpy(breakdown, complaint);
  } else if (item->time) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *item->time = now.tv_sec + now.tv_nsec * 1e-9;
  } else {
    memcpy(item->target, item->source, item->bytes);
  }
}

static int drain(void *stream, bool is_everything) {
  work *item = queued.first;
  queued = (list){NULL, &queued.first};
  open_device_memory(true);
  for (work *next; item; item = next) {
    next = item->next;
    if (is_everything || (item->stream == stream && item->device == current_device())) {
      if (!*breakdown) perform(item);
      free(item);
    } else {
      append(&queued, item);
    }
  }
  open_device_memory(false);
  return *breakdown ? refuse(KERNEL_FAILED, "%s", breakdown) : 0;
}

static int enqueue(work *item) {
  append(&queued, item);
  if (docc_panel.shares_host_memory) drain(NULL, true);
  return 0;
}

static list *capture_of(void *handle) { return handle ? ((stream *)handle)->capture : NULL; }

DOCC_EMULATED void docc_reset_stand_in(void) {
  pthread_mutex_lock(&driver_lock);
  strcpy(breakdown, "reset"); /* So that what is still queued is dropped. */
  drain(NULL, true);
  *breakdown = 0;
  docc_panel = (docc_emulator_panel){.graphs = docc_panel.graphs, .allocations = docc_panel.allocations};
  pthread_mutex_unlock(&driver_lock);
}

/* Devices and code */

static int start(unsigned flags) {
  ENTER(false);
  has_started = true;
  return 0;
}

static int count_devices(int *count) {
  ENTER(false);
  REQUIRE(has_started, "the driver has not been started");
  *count = DEVICES;
  return 0;
}

static int tell_device(int *index) {
  ENTER(false);
  return (*index = current_device()) < 0 ? refuse(NO_CONTEXT, "no device is selected") : 0;
}

static int load_module(void **handle, const void *image) {
  ENTER(true);
  module loaded = {.device = current_device()};
  int code = open_module(&loaded, image);
  if (!code) *handle = memcpy(malloc(sizeof loaded), &loaded, sizeof loaded);
  return code;
}

static int unload_module(void *handle) {
  ENTER(true);
  munmap((void *)((module *)handle)->file, ((module *)handle)->file_bytes);
  free(handle);
  return 0;
}

static int find_kernel(void **handle, void *module, const char *name) {
  ENTER(true);
  return open_kernel(*handle = malloc(sizeof(kernel)), module, name);
}

static int launch(void *handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                  unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream,
                  void **arguments, void **extra) {
  ENTER(true);
  const kernel *kernel = handle;
  REQUIRE(kernel->device == current_device(), "%s was loaded on another device", kernel->name);
  REQUIRE(blocks >= 1 && blocks <= INT32_MAX, "a grid of %u blocks", blocks);
  REQUIRE(threads >= 1 && threads <= MOST_THREADS && threads <= kernel->threads, "a block of %u threads", threads);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes && !extra &&
              kernel->arguments <= MOST_ARGUMENTS, "a kind of launch that the stand-in does not have");
  work *item = new_work(stream, kernel->arguments * sizeof(int64_t));
  item->kernel = kernel, item->blocks = blocks, item->threads = threads;
  for (int n = 0; n < kernel->arguments; n++) memcpy(&item->words[n], arguments[n], sizeof(int64_t));
  if (capture_of(stream)) return append(capture_of(stream), item), 0;
  docc_panel.launches++;
  return enqueue(item);
}

/* Memory */

static int allocate(void **memory, size_t bytes) {
  ENTER(true);
  return allocate_on(current_device(), memory, bytes);
}

static int release(void *memory) {
  ENTER(true);
  docc_panel.waits++;
  int code = drain(NULL, true);
  return code ? code : free_allocation(memory);
}

static int allocate_on_host(void **memory, size_t bytes, unsigned flags) {
  ENTER(true);
  REQUIRE(flags & 2, "the stand-in has only host memory that is mapped");
  return add_allocation((region){*memory = malloc(bytes), bytes, HOST});
}

static int map_from_host(void **mapped, void *memory, unsigned flags) {
  ENTER(true);
  REQUIRE(allocation_of(memory, 1) && !flags, "%p is not mapped", memory);
  *mapped = memory;
  return 0;
}

#define REQUIRE_COPY(device, host)                                                                    \
  REQUIRE(docc_panel.shares_host_memory || allocation_of(device, bytes), "a copy leaves its allocation"); \
  REQUIRE(!allocation_of(host, 1) && !capture_of(stream), "a kind of copy that the stand-in does not have")

/* The source is read at once, as that of a real copy from pageable memory is. */
static int copy_in(void *device, const void *host, size_t bytes, void *stream) {
  ENTER(true);
  REQUIRE_COPY(device, host);
  work *item = new_work(stream, bytes);
  item->target = device, item->source = memcpy(item->words, host, bytes), item->bytes = bytes;
  docc_panel.bytes_in += bytes;
  return enqueue(item);
}

static int copy_out(void *host, const void *device, size_t bytes, void *stream) {
  ENTER(true);
  REQUIRE_COPY(device, host);
  work *item = new_work(stream, 0);
  item->target = host, item->source = device, item->bytes = bytes;
  docc_panel.bytes_out += bytes;
  return enqueue(item);
}

/* Streams and graphs */

static int create_stream(void **handle, unsigned flags) {
  ENTER(true);
  REQUIRE(flags == 1, "the stand-in has only streams that do not wait for the default one");
  *handle = calloc(1, sizeof(stream));
  return 0;
}

static int wait_for_stream(void *stream) {
  ENTER(true);
  REQUIRE(!capture_of(stream), "a wait for a stream that is being captured");
  docc_panel.waits++;
  return drain(stream, false);
}

static int is_capturing(void *stream, int *status) {
  ENTER(true);
  *status = capture_of(stream) != NULL;
  return 0;
}

static list *new_list(void) {
  list *made = malloc(sizeof *made);
  *made = (list){NULL, &made->first};
  return made;
}

static int begin_capture(void *handle, int mode) {
  ENTER(true);
  REQUIRE(handle && !capture_of(handle), "this stream cannot be captured");
  ((stream *)handle)->capture = new_list();
  return 0;
}

/* Like a real driver, this ends the capture even when it fails. */
static int end_capture(void *handle, void **graph) {
  list *captured = capture_of(handle);
  if (captured) ((stream *)handle)->capture = NULL;
  ENTER(true);
  REQUIRE(*graph = captured, "this stream is not being captured");
  return 0;
}

static int instantiate(void **replay, void *graph, unsigned long long flags) {
  ENTER(true);
  *replay = new_list();
  for (work *item = ((list *)graph)->first; item; item = item->next) append(*replay, copy_of(item));
  docc_panel.graphs++;
  return 0;
}

static int destroy_graph(void *graph) {
  ENTER(true);
  for (work *item = ((list *)graph)->first, *next; item; item = next) next = item->next, free(item);
  free(graph);
  return 0;
}

static int destroy_replay(void *replay) {
  docc_panel.graphs--;
  return destroy_graph(replay);
}

static int launch_replay(void *replay, void *stream) {
  ENTER(true);
  REQUIRE(!capture_of(stream), "a graph is launched into a capture");
  for (work *item = ((list *)replay)->first; item; item = item->next) {
    work *again = copy_of(item);
    again->stream = stream;
    enqueue(again);
  }
  docc_panel.graph_launches++;
  return 0;
}

/* Events */

static int create_event(void **handle, unsigned flags) {
  ENTER(true);
  *handle = calloc(1, sizeof(event));
  return 0;
}

static int record_event(void *handle, void *stream) {
  ENTER(true);
  work *item = new_work(stream, 0);
  *(event *)handle = (event){0, stream};
  item->time = &((event *)handle)->time;
  return enqueue(item);
}

static int wait_for_event(void *handle) { return wait_for_stream(((event *)handle)->stream); }

static int time_between(float *milliseconds, void *first, void *second) {
  ENTER(true);
  REQUIRE(((event *)first)->time && ((event *)second)->time, "an event has not happened yet");
  *milliseconds = (((event *)second)->time - ((event *)first)->time) * 1e3;
  return 0;
}

/* The memory stays, since the queue may still point to it. */
static int destroy_event(void *handle) {
  ENTER(true);
  return 0;
}
