/* Loads the device code and queues batches. It follows docc_gpu_device.c in one unit.

   A graph holds the addresses and sizes with which it was built. So a batch that is new is
   launched kernel by kernel, and one that comes a second time with the very same words becomes a
   graph that is replayed from then on. Allocators reuse their blocks, so a model soon settles on a few.

   The length of a key-value cache never comes twice. But few kernels depend on it, so a new batch
   inherits the graph of the one before, and only the nodes that differ are changed.

   Graphs are built node by node. While any stream is captured, in whatever mode, a thread that waits
   for the whole device gets an error. */

#ifndef DOCC_KERNEL_NODE
#define DOCC_KERNEL_NODE(...) NULL
#endif
#ifndef DOCC_MOST_CHANGES
#define DOCC_MOST_CHANGES INT64_MAX
#endif

enum {
  REMEMBERED_BATCHES = 32,
  SHORTEST_GRAPH = 3, /* In kernels. Fewer are launched as quickly one by one. */
  FAULT_PLACES = 512, /* The first is fatal. Threads that wait for their work share the others. */
  MOST_ARGUMENTS = 512,
};

typedef struct {
  void *graph, *replay; /* The second is launched. Changing it takes a node of the first. */
  int64_t changes, node_count;
  void *nodes[];
} graph;

typedef struct {
  int64_t *words, length, last_use;
  const docc_faults *faults;
  void *stream; /* That it first came on. */
  bool has_recurred;
  graph *graph;
} batch;

typedef struct {
  pthread_mutex_t lock;
  void **kernels; /* Null until the code is loaded. */
  void *stream;   /* For the checks, since the caller's may be captured. */
  volatile docc_faults *faults;
  docc_faults *mapped_faults;
  bool replays;
  batch batches[REMEMBERED_BATCHES];
  int64_t clock;
} gpu;

static gpu gpus[DOCC_MOST_DEVICES] = {[0 ... DOCC_MOST_DEVICES - 1] = {PTHREAD_MUTEX_INITIALIZER}};

static int32_t current_gpu(gpu **found) {
  int index;
  TRY(driver.current_device(&index), "tell the current GPU");
  if (index < 0 || index >= device_count) return fail("cannot use device %d", index);
  *found = &gpus[index];
  return 0;
}

/* Faults */

static int own_fault_place(void) {
  static unsigned threads;
  static _Thread_local int place;
  if (!place) place = 1 + __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED) % (FAULT_PLACES - 1);
  return place;
}

static int fault_place(const docc_call *call) { return call->is_unattended ? 0 : own_fault_place(); }

/* A fatal fault stays, since the device does not recover from it. */
static int32_t take_fault(gpu *gpu, int place) {
  int32_t fault = gpu->faults ? gpu->faults[place].fault : 0;
  if (fault && place) gpu->faults[place].fault = 0;
  return fault;
}

/* Launching */

static const int64_t *next_step(const int64_t *step) {
  const docc_kernel *kernel = &docc_code.kernels[step[0]];
  return step + DOCC_STEP_HEAD + kernel->pointers + kernel->sizes;
}

typedef struct {
  void *const *kernels;
  const int64_t *step;
  const docc_faults *faults;
  void *stream;
  graph *graph; /* With one, nothing runs. A step becomes a new node of it, or changes `node`. */
  void *node;
} launch;

static int32_t launch_step(void *context) {
  launch *launch = context;
  const docc_kernel *kernel = &docc_code.kernels[launch->step[0]];
  const int64_t blocks = launch->step[1], *words = launch->step + DOCC_STEP_HEAD;
  int count = kernel->pointers + kernel->sizes;
  if (blocks <= 0) return 0;
  if (blocks > UINT32_MAX / kernel->threads || count >= MOST_ARGUMENTS)
    return fail("the kernel %s is too large for one launch", kernel->name);
  void *arguments[MOST_ARGUMENTS];
  for (int n = 0; n < count; n++) {
    if (n < kernel->pointers && words[n] % 16)
      return fail("the kernel %s got a buffer that does not start at a multiple of 16 bytes", kernel->name);
    arguments[n] = (void *)&words[n];
  }
  arguments[count] = &launch->faults;
  void *function = launch->kernels[launch->step[0]];
  graph *graph = launch->graph;
  if (!graph)
    return checked(driver.launch(function, blocks, 1, 1, kernel->threads, 1, 1, 0, launch->stream, arguments, NULL),
                   "launch a kernel");
  const void *described = DOCC_KERNEL_NODE(function, blocks, kernel->threads, arguments);
  if (launch->node) return checked(driver.change_kernel(graph->replay, launch->node, described), "change a graph");
  void **node = &graph->nodes[graph->node_count++], **earlier = node == graph->nodes ? NULL : node - 1;
  return checked(driver.add_kernel(node, graph->graph, earlier, earlier != NULL, described), "add a kernel to a graph");
}

static int32_t launch_steps(launch launch, int64_t length, double *timers) {
  for (const int64_t *end = launch.step + length; launch.step < end; launch.step = next_step(launch.step)) {
    double seconds;
    if (timers && launch.step[1] > 0 && launch.step[2] >= 0) {
      PASS_ON(time_on(launch.stream, launch_step, &launch, &seconds));
      timers[launch.step[2]] += seconds;
    } else {
      PASS_ON(launch_step(&launch));
    }
  }
  return 0;
}

/* Loading */

static int32_t check_instruction(gpu *gpu, const docc_call *call, void **kernels, int32_t check) {
  int place = own_fault_place();
  int64_t step[DOCC_STEP_HEAD] = {check, 1, -1};
  PASS_ON(launch_step(&(launch){kernels, step, gpu->mapped_faults + place, gpu->stream}));
  PASS_ON(wait_for(gpu->stream));
  if (!take_fault(gpu, place)) return 0;
  for (int32_t n = 0; n < docc_code.kernel_count; n++)
    if (docc_code.kernels[n].check == check) kernels[n] = kernels[docc_code.kernels[n].plain];
  char text[256];
  snprintf(text, sizeof text,
           "docc: a matrix instruction gave a wrong result in %s on this GPU. Plain kernels, which "
           "are much slower, take its place. Please report this.",
           docc_code.kernels[check].name);
  call->warn ? call->warn(text) : (void)fprintf(stderr, "%s\n", text);
  return 0;
}

static bool is_check(int32_t kernel) {
  for (int32_t n = 0; n < docc_code.kernel_count; n++)
    if (docc_code.kernels[n].check == kernel) return true;
  return false;
}

static int32_t load_kernels(gpu *gpu, const docc_call *call, void **modules, void **kernels) {
  char purpose[96];
  snprintf(purpose, sizeof purpose, "load code that was built for %s", docc_code.architecture);
  for (int32_t n = 0; n < docc_code.image_count; n++)
    TRY(driver.load_module(&modules[n], docc_code.images[n].code), purpose);
  for (int32_t n = 0; n < docc_code.kernel_count; n++) {
    const docc_kernel *kernel = &docc_code.kernels[n];
    TRY(driver.find_kernel(&kernels[n], modules[kernel->image], kernel->name), purpose);
  }
  for (int32_t n = 0; n < docc_code.kernel_count; n++)
    if (is_check(n)) PASS_ON(check_instruction(gpu, call, kernels, n));
  return 0;
}

static int32_t load(gpu *gpu, const docc_call *call) {
  if (!gpu->stream) TRY(driver.create_stream(&gpu->stream, DOCC_STREAM_NON_BLOCKING), "make a stream");
  if (!gpu->faults) {
    void *memory;
    size_t bytes = FAULT_PLACES * sizeof(docc_faults);
    TRY(driver.allocate_on_host(&memory, bytes, DOCC_HOST_MAPPED), "allocate host memory");
    gpu->faults = memset(memory, 0, bytes);
    gpu->faults[0].is_fatal = true;
  }
  TRY(driver.map_from_host((void **)&gpu->mapped_faults, (void *)gpu->faults, 0), "map host memory");
  const char *replays = getenv("DOCC_GPU_REPLAY");
  gpu->replays = driver.change_kernel && (!replays || strcmp(replays, "0"));

  void **kernels = calloc(docc_code.kernel_count + docc_code.image_count, sizeof(void *));
  if (!kernels) return fail("the host is out of memory");
  void **modules = kernels + docc_code.kernel_count;
  int32_t status = load_kernels(gpu, call, modules, kernels);
  if (status) {
    /* The first failure is the one to report. */
    for (int32_t n = 0; n < docc_code.image_count && modules[n]; n++) driver.unload_module(modules[n]);
    free(kernels);
    return status;
  }
  gpu->kernels = kernels;
  return 0;
}

/* Loading allocates and waits. That would spoil a capture, on any thread, unless the driver is told
   that it is no part of one. */
static int32_t load_beside_captures(gpu *gpu, const docc_call *call) {
  int mode = DOCC_CAPTURE_RELAXED;
  if (!driver.exchange_capture_mode) return load(gpu, call);
  TRY(driver.exchange_capture_mode(&mode), "set the mode of captures");
  int32_t status = load(gpu, call);
  int code = driver.exchange_capture_mode(&mode);
  return status ? status : checked(code, "set the mode of captures");
}

/* Replaying */

static int64_t count_kernels(const int64_t *words, int64_t length) {
  int64_t count = 0;
  for (const int64_t *step = words; step < words + length; step = next_step(step)) count += step[1] > 0;
  return count;
}

/* The driver keeps a graph that is still running until it has finished. */
static int drop_graph(batch *batch) {
  graph *old = batch->graph;
  if (!old) return 0;
  int first = old->replay ? driver.destroy_replay(old->replay) : 0;
  int second = old->graph ? driver.destroy_graph(old->graph) : 0;
  free(old), batch->graph = NULL;
  return first ? first : second;
}

static int32_t build_graph(gpu *gpu, batch *batch) {
  graph *fresh = calloc(1, sizeof(graph) + count_kernels(batch->words, batch->length) * sizeof(void *));
  if (!(batch->graph = fresh)) return fail("the host is out of memory");
  TRY(driver.create_graph(&fresh->graph, 0), "begin a graph");
  PASS_ON(launch_steps((launch){gpu->kernels, batch->words, batch->faults, NULL, fresh}, batch->length, NULL));
  return checked(driver.instantiate(&fresh->replay, fresh->graph, 0), "instantiate a graph");
}

static bool differs(const int64_t *step, const int64_t *other) {
  return step[1] > 0 && memcmp(step, other, (next_step(step) - step) * sizeof(int64_t));
}

/* How many nodes must change to turn the graph of `old` into that of `fresh`, or -1 if that cannot be.
   A batch that has recurred keeps its graph. So does another stream, or the two would take turns. */
static int64_t count_changes(const batch *old, const batch *fresh) {
  if (old->has_recurred || old->length != fresh->length || old->faults != fresh->faults ||
      old->stream != fresh->stream)
    return -1;
  int64_t count = 0;
  for (const int64_t *step = fresh->words; step < fresh->words + fresh->length; step = next_step(step)) {
    const int64_t *other = old->words + (step - fresh->words);
    if (step[0] != other[0] || (step[1] > 0) != (other[1] > 0)) return -1;
    count += differs(step, other);
  }
  return count;
}

static int32_t inherit_graph(gpu *gpu, batch *old, batch *fresh) {
  graph *graph = fresh->graph = old->graph;
  old->graph = NULL;
  launch change = {gpu->kernels, fresh->words, fresh->faults, NULL, graph};
  for (void **node = graph->nodes; change.step < fresh->words + fresh->length; change.step = next_step(change.step)) {
    if (change.step[1] > 0) change.node = *node++;
    if (!differs(change.step, old->words + (change.step - fresh->words))) continue;
    graph->changes++;
    PASS_ON(launch_step(&change));
  }
  return 0;
}

/* A new batch gets a graph only if it is much like an earlier one. */
static int32_t find_graph(gpu *gpu, batch *fresh) {
  batch *latest = NULL;
  for (batch *old = gpu->batches; old < gpu->batches + REMEMBERED_BATCHES; old++)
    if (old != fresh && (!latest || old->last_use > latest->last_use) && count_changes(old, fresh) >= 0) latest = old;
  if (!latest) return 0;
  if (!latest->graph)
    return 2 * count_changes(latest, fresh) < count_kernels(fresh->words, fresh->length) ? build_graph(gpu, fresh) : 0;
  if (latest->graph->changes < DOCC_MOST_CHANGES) return inherit_graph(gpu, latest, fresh);
  TRY(drop_graph(latest), "free a graph");
  return build_graph(gpu, fresh);
}

/* In the place of the one that was used longest ago, if it is new. */
static int32_t remember(gpu *gpu, const launch *steps, int64_t length, batch **found) {
  const size_t bytes = length * sizeof(int64_t);
  batch *oldest = gpu->batches;
  for (batch *known = gpu->batches; known < gpu->batches + REMEMBERED_BATCHES; known++) {
    if (known->length == length && known->faults == steps->faults && !memcmp(known->words, steps->step, bytes))
      return known->has_recurred = true, *found = known, 0;
    if (known->last_use < oldest->last_use) oldest = known;
  }
  TRY(drop_graph(oldest), "free a graph");
  int64_t *words = realloc(oldest->words, bytes);
  if (!words) return fail("the host is out of memory");
  *(*found = oldest) = (batch){memcpy(words, steps->step, bytes), length, 0, steps->faults, steps->stream};
  return 0;
}

static int32_t launch_or_replay(gpu *gpu, launch steps, int64_t length) {
  batch *batch;
  PASS_ON(remember(gpu, &steps, length, &batch));
  batch->last_use = ++gpu->clock;
  int32_t status = batch->graph ? 0 : (batch->has_recurred ? build_graph : find_graph)(gpu, batch);
  /* A graph that is half made is of no use. The first failure is the one to report. */
  if (status) return drop_graph(batch), status;
  if (!batch->graph) return launch_steps(steps, length, NULL);
  return checked(driver.launch_replay(batch->graph->replay, steps.stream), "launch a graph");
}

static int32_t submit(gpu *gpu, const docc_call *call, const int64_t *words, int64_t length) {
  PASS_ON(take_fault(gpu, 0));
  if (!gpu->kernels) PASS_ON(load_beside_captures(gpu, call));
  launch steps = {gpu->kernels, words, gpu->mapped_faults + fault_place(call), call->stream};
  if (call->seconds || !gpu->replays || count_kernels(words, length) < SHORTEST_GRAPH)
    return launch_steps(steps, length, call->seconds);
  /* A caller who captures a graph of their own gets the kernels in that. */
  int is_captured;
  TRY(driver.is_capturing(call->stream, &is_captured), "tell whether the stream is captured");
  return is_captured ? launch_steps(steps, length, NULL) : launch_or_replay(gpu, steps, length);
}

int32_t docc_submit(const docc_call *call, const int64_t *words, int64_t length) {
  gpu *gpu;
  PASS_ON(current_gpu(&gpu));
  pthread_mutex_lock(&gpu->lock);
  int32_t status = submit(gpu, call, words, length);
  pthread_mutex_unlock(&gpu->lock);
  return status;
}

/* Waiting */

int32_t docc_device_finish(const docc_call *call) {
  gpu *gpu;
  PASS_ON(current_gpu(&gpu));
  int32_t status = wait_for(call->stream), fault = take_fault(gpu, fault_place(call));
  return fault ? fault : status;
}

int32_t docc_read_flag(const docc_call *call, const void *address) {
  uint8_t flag = 0;
  int32_t status = checked(driver.copy_out(&flag, address, 1, call->stream), "copy from the GPU");
  if (!status) status = docc_device_finish(call);
  return status ? -status : flag != 0;
}
