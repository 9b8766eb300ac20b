/* The functions of docc_gpu_driver.h. The vendor's file exports them under their real names. */

static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static bool has_started;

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

DOCC_EMULATED void docc_reset_stand_in(void) {
  pthread_mutex_lock(&driver_lock);
  strcpy(breakdown, "reset"); /* So that what is still queued is dropped. */
  drain(NULL);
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

static int kernel_work(work **made, const kernel *kernel, const unsigned blocks[3], const unsigned threads[3],
                       unsigned shared_bytes, void **arguments, void **extra) {
  REQUIRE(kernel->device == current_device(), "%s was loaded on another device", kernel->name);
  REQUIRE(*blocks >= 1 && *blocks <= INT32_MAX, "a grid of %u blocks", *blocks);
  REQUIRE(*threads >= 1 && *threads <= MOST_THREADS && *threads <= kernel->threads, "a block of %u threads", *threads);
  REQUIRE(blocks[1] * blocks[2] * threads[1] * threads[2] == 1 && !shared_bytes && !extra &&
              kernel->arguments <= MOST_ARGUMENTS, "a kind of launch that the stand-in does not have");
  work *item = *made = new_work(KERNEL, kernel->arguments * sizeof(int64_t));
  item->kernel = kernel, item->blocks = *blocks, item->threads = *threads;
  for (int n = 0; n < kernel->arguments; n++) memcpy(&item->words[n], arguments[n], sizeof(int64_t));
  return 0;
}

static int launch(void *kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                  unsigned threads_y, unsigned threads_z, unsigned shared_bytes, stream *stream,
                  void **arguments, void **extra) {
  ENTER(true);
  REQUIRE(end_of(stream).device == current_device(), "a launch into a stream of another device");
  unsigned blocks[] = {blocks_x, blocks_y, blocks_z}, threads[] = {threads_x, threads_y, threads_z};
  work *item;
  int code = kernel_work(&item, kernel, blocks, threads, shared_bytes, arguments, extra);
  docc_panel.launches += !code && !capture_of(stream);
  return code ?: enqueue(stream, item);
}

/* Memory */

static int allocate(void **memory, size_t bytes) {
  ENTER(true);
  return check_captures("an allocation") ?: allocate_on(current_device(), memory, bytes);
}

static int release(void *memory) {
  ENTER(true);
  return check_captures("freeing memory") ?: drain(NULL) ?: free_allocation(memory);
}

static int allocate_on_host(void **memory, size_t bytes, unsigned flags) {
  ENTER(true);
  REQUIRE(flags & 2, "the stand-in has only host memory that is mapped");
  return check_captures("an allocation") ?: add_allocation((region){*memory = malloc(bytes), bytes, HOST});
}

static int map_from_host(void **mapped, void *memory, unsigned flags) {
  ENTER(true);
  REQUIRE(allocation_of(memory, 1) && !flags, "%p is not mapped", memory);
  *mapped = memory;
  return 0;
}

/* A source in pageable memory is read at once, as that of a real copy is. */
static int copy(void *target, const void *source, size_t bytes, stream *stream) {
  ENTER(true);
  REQUIRE(is_on_device(target) || is_on_device(source), "a copy has no side on a device");
  REQUIRE(is_valid(target, bytes) && is_valid(source, bytes), "a copy leaves its allocation");
  bool is_pageable = !allocation_of(source, bytes);
  if (capture_of(stream) && (is_pageable || !allocation_of(target, bytes)))
    return spoil(stream, "a copy with pageable memory");
  work *item = new_work(COPY, is_pageable ? bytes : 0);
  item->target = target, item->bytes = bytes;
  item->source = is_pageable ? memcpy(item->words, source, bytes) : source;
  docc_panel.bytes_in += is_on_device(source) ? 0 : bytes;
  docc_panel.bytes_out += is_on_device(target) ? 0 : bytes;
  return enqueue(stream, item);
}

static int copy_in(void *device, const void *host, size_t bytes, stream *stream) {
  REQUIRE(!is_on_device(host), "a copy from the host starts on a device");
  return copy(device, host, bytes, stream);
}

static int copy_out(void *host, const void *device, size_t bytes, stream *stream) {
  REQUIRE(!is_on_device(host), "a copy to the host ends on a device");
  return copy(host, device, bytes, stream);
}

/* Streams */

static int create_stream(stream **made, unsigned flags) {
  ENTER(true);
  REQUIRE(flags == 1, "the stand-in has only streams that do not wait for the default one");
  stream fresh = {streams, current_device()};
  streams = *made = memcpy(malloc(sizeof fresh), &fresh, sizeof fresh);
  return 0;
}

static int wait_for_stream(stream *stream) {
  ENTER(true);
  if (capture_of(stream)) return spoil(stream, "a wait");
  point end = end_of(stream);
  return check_captures("a wait") ?: drain(&end);
}

static int is_capturing(stream *stream, int *status) {
  ENTER(true);
  *status = capture_of(stream) ? 1 + stream->capture.is_spoilt : 0;
  return 0;
}

static int exchange_capture_mode(int *mode) {
  int previous = capture_mode;
  return capture_mode = *mode, *mode = previous, 0;
}

static int begin_capture(stream *stream, int mode) {
  static int64_t number;
  ENTER(true);
  REQUIRE(stream && !capture_of(stream), "this stream cannot be captured");
  stream->capture = (__typeof__(stream->capture)){calloc(1, sizeof(list)), ++number, mode, pthread_self()};
  docc_panel.captures++;
  return 0;
}

/* Like a real driver, this ends the capture even when it fails. */
static int end_capture(stream *stream, list **graph) {
  list *captured = capture_of(stream);
  if (captured) stream->capture.graph = NULL;
  ENTER(true);
  REQUIRE(captured, "this stream is not being captured");
  if (stream->capture.is_spoilt) return refuse(CAPTURE_SPOILT, "an earlier error has spoilt the capture");
  return *graph = captured, 0;
}

/* Graphs */

static int create_graph(list **graph, unsigned flags) {
  ENTER(true);
  *graph = calloc(1, sizeof(list));
  return 0;
}

static int add_kernel(work **node, list *graph, work *const *earlier, size_t count, const kernel *kernel,
                      const unsigned blocks[3], const unsigned threads[3], unsigned shared_bytes,
                      void **arguments, void **extra) {
  ENTER(true);
  REQUIRE(graph->first ? count == 1 && *earlier == graph->last : !count, "a node does not follow the last one");
  return kernel_work(node, kernel, blocks, threads, shared_bytes, arguments, extra) ?: (append(graph, *node), 0);
}

static int instantiate(list **replay, list *graph, unsigned long long flags) {
  ENTER(true);
  *replay = calloc(1, sizeof(list));
  for (work *item = graph->first; item; item = item->next)
    append(*replay, copy_of(item)), (*replay)->last->node = item;
  docc_panel.graphs++;
  return 0;
}

/* Launches that are queued already have copies of their own. */
static int change_kernel(list *replay, work *node, const kernel *kernel, const unsigned blocks[3],
                         const unsigned threads[3], unsigned shared_bytes, void **arguments, void **extra) {
  ENTER(true);
  work *item = replay->first, *changed;
  while (item && item->node != node) item = item->next;
  REQUIRE(item && item->kernel == kernel, "the graph has no such node");
  int code = kernel_work(&changed, kernel, blocks, threads, shared_bytes, arguments, extra);
  if (code) return code;
  changed->next = item->next, changed->node = node;
  memcpy(item, changed, item->size), free(changed);
  docc_panel.node_changes++;
  return 0;
}

static int destroy_graph(list *graph) {
  ENTER(true);
  for (work *item = graph->first, *next; item; item = next) next = item->next, free(item);
  free(graph);
  return 0;
}

static int destroy_replay(list *replay) {
  docc_panel.graphs--;
  return destroy_graph(replay);
}

static int launch_replay(list *replay, stream *stream) {
  ENTER(true);
  if (capture_of(stream)) return spoil(stream, "the launch of a graph");
  for (work *item = replay->first; item; item = item->next) enqueue(stream, copy_of(item));
  docc_panel.graph_launches++;
  return 0;
}

/* Events */

typedef struct {
  point place;
  double time;
} event;

static int create_event(event **made, unsigned flags) {
  ENTER(true);
  *made = calloc(1, sizeof(event));
  (*made)->place.device = current_device();
  return 0;
}

static int record_event(event *event, stream *stream) {
  ENTER(true);
  REQUIRE(event->place.device == end_of(stream).device, "an event is recorded on another device");
  REQUIRE(!capture_of(stream), "the stand-in captures no events");
  work *item = new_work(RECORD, 0);
  item->target = &event->time;
  enqueue(stream, item);
  event->place = item->place, event->time = 0;
  return 0;
}

static int wait_for_event(event *event) {
  ENTER(true);
  return check_captures("a wait") ?: drain(&event->place);
}

static int time_between(float *milliseconds, event *first, event *second) {
  ENTER(true);
  REQUIRE(first->time && second->time, "an event has not happened yet");
  *milliseconds = (second->time - first->time) * 1e3;
  return 0;
}

/* The memory stays, since the queue may still point to it. */
static int destroy_event(event *event) {
  ENTER(true);
  return 0;
}
