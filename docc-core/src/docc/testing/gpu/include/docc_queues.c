/* The work that streams hold, and the rules of capturing one.

   Work is only queued, and is done when the host waits for it: code that forgets to wait for a
   stream sees none of its results. Work that fails leaves the device failed, as a real one is. */
#include <pthread.h>
#include <time.h>

/* A stream's work up to some item. Each device has a default stream of its own, which is null. */
typedef struct {
  struct stream *stream;
  int device;
  int64_t serial;
} point;

typedef struct work {
  struct work *next;
  size_t size;
  point place;
  enum { KERNEL, COPY, FILL, RECORD, WAIT } kind;
  const kernel *kernel;
  struct work *node; /* In a replay: the node of the graph that it is a copy of. */
  unsigned blocks, threads;
  void *target;
  const void *source;
  size_t bytes;
  point awaited;
  int64_t words[]; /* A kernel's arguments, the bytes of a copy from the host, or that of a fill. */
} work;

typedef struct {
  work *first, *last;
} list;

enum { GLOBAL, THREAD_LOCAL, RELAXED };

typedef struct stream {
  struct stream *next;
  int device;
  struct {
    list *graph; /* Null if the stream is not being captured. */
    int64_t number;
    int mode;
    pthread_t thread;
    bool is_spoilt;
  } capture;
} stream;

static list queued;
static stream *streams;
static char breakdown[sizeof complaint];
static _Thread_local int capture_mode = GLOBAL;

/* The vendor's file defines this: the thread's device, or -1. */
static int current_device(void);

static point end_of(stream *stream) { return (point){stream, stream ? stream->device : current_device(), INT64_MAX}; }
static list *capture_of(stream *stream) { return stream ? stream->capture.graph : NULL; }

static work *new_work(int kind, size_t bytes) {
  work *item = calloc(1, sizeof *item + bytes);
  item->kind = kind, item->size = sizeof *item + bytes;
  return item;
}

static work *copy_of(const work *item) { return memcpy(malloc(item->size), item, item->size); }

static void append(list *list, work *item) {
  item->next = NULL;
  list->last = *(list->first ? &list->last->next : &list->first) = item;
}

static int enqueue(stream *stream, work *item) {
  static int64_t serial;
  item->place = end_of(stream), item->place.serial = ++serial;
  append(capture_of(stream) ?: &queued, item);
  return 0;
}

/* With no point, all work is before it. */
static bool is_before(const work *item, const point *end) {
  return !end || (item->place.stream == end->stream && item->place.device == end->device &&
                  item->place.serial <= end->serial);
}

static bool is_reached(point end) {
  for (work *item = queued.first; item; item = item->next)
    if (is_before(item, &end)) return false;
  return true;
}

static work *take_first_before(const point *end) {
  for (work *item = queued.first, *previous = NULL; item; previous = item, item = item->next) {
    if (!is_before(item, end)) continue;
    *(previous ? &previous->next : &queued.first) = item->next;
    if (queued.last == item) queued.last = previous;
    return item;
  }
  return NULL;
}

static bool is_on_device(const void *address) { return arena && (size_t)((char *)address - arena) < DEVICE_BYTES; }
static bool is_valid(const void *address, size_t bytes) { return !is_on_device(address) || allocation_of(address, bytes); }

static void reach(const point *end);

static int perform(const work *item) {
  int64_t arguments[MOST_ARGUMENTS] = {0};
  struct timespec now;
  if (!is_valid(item->target, item->bytes) || !is_valid(item->source, item->bytes))
    return refuse(KERNEL_FAILED, "a copy uses memory that has been freed");
  switch (item->kind) {
    case KERNEL:
      memcpy(arguments, item->words, item->kernel->arguments * sizeof(int64_t));
      return run_grid(item->kernel, item->blocks, item->threads, arguments);
    case COPY: return memmove(item->target, item->source, item->bytes), 0;
    case FILL: return memset(item->target, item->words[0], item->bytes), 0;
    case RECORD:
      clock_gettime(CLOCK_MONOTONIC, &now);
      return *(double *)item->target = now.tv_sec + now.tv_nsec * 1e-9, 0;
    case WAIT: return reach(&item->awaited), 0;
  }
}

static void reach(const point *end) {
  for (work *item; (item = take_first_before(end)); free(item))
    if (!*breakdown && perform(item)) strcpy(breakdown, complaint);
}

static int drain(const point *end) {
  docc_panel.waits++;
  open_device_memory(true);
  reach(end);
  open_device_memory(false);
  return *breakdown ? refuse(KERNEL_FAILED, "%s", breakdown) : 0;
}

static int spoil(stream *captured, const char *deed) {
  captured->capture.is_spoilt = true;
  return refuse(NOT_WHILE_CAPTURING, "%s while a stream is being captured", deed);
}

/* For calls that may wait for the device. The modes are those of cudaThreadExchangeStreamCaptureMode. */
static int check_captures(const char *deed) {
  for (stream *each = streams; each && capture_mode != RELAXED; each = each->next) {
    if (!capture_of(each) || each->capture.mode == RELAXED) continue;
    if (pthread_equal(each->capture.thread, pthread_self())) return spoil(each, deed);
    if (capture_mode == GLOBAL && each->capture.mode == GLOBAL) return spoil(each, deed);
  }
  return 0;
}
