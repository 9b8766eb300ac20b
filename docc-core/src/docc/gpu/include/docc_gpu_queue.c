/* Loads the device code and queues batches. It follows docc_gpu_device.c in one unit.

   A graph holds the addresses and sizes with which it was built. So a batch that is new is
   launched kernel by kernel, and one that comes a second time with the very same words becomes a
   graph that is replayed from then on. Allocators reuse their blocks, so a model soon settles on a few.

   Graphs are built node by node. While any stream is captured, in whatever mode, a thread that waits
   for the whole device gets an error. */

#ifndef DOCC_KERNEL_NODE
#define DOCC_KERNEL_NODE(...) NULL
#endif

enum {
  REMEMBERED_BATCHES = 32,
  SHORTEST_GRAPH = 3, /* In kernels. Fewer are launched as quickly one by one. */
  FAULT_PLACES = 512, /* The first is fatal. Threads that wait for their work share the others. */
  MOST_ARGUMENTS = 512,
};

typedef struct {
  int64_t *words, length, last_use;
  const docc_faults *faults;
  void *replay;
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
  void *graph, *last_node; /* With a graph, the steps become its nodes and nothing runs. */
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
  void *function = launch->kernels[launch->step[0]], *earlier = launch->last_node;
  if (launch->graph)
    return checked(driver.add_kernel(&launch->last_node, launch->graph, earlier ? &earlier : NULL, earlier != NULL,
                                     DOCC_KERNEL_NODE(function, blocks, kernel->threads, arguments)),
                   "add a kernel to a graph");
  return checked(driver.launch(function, blocks, 1, 1, kernel->threads, 1, 1, 0, launch->stream, arguments, NULL),
                 "launch a kernel");
}

static int32_t launch_steps(launch launch, int64_t length, double *timers) {
  for (const int64_t *end = launch.step + length; launch.step < end; launch.step = next_step(launch.step)) {
    double seconds;
    if (timers && launch.step[2] >= 0) {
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
  gpu->replays = driver.add_kernel && (!replays || strcmp(replays, "0"));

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

static int32_t build_graph(gpu *gpu, batch *batch) {
  launch steps = {gpu->kernels, batch->words, batch->faults};
  TRY(driver.create_graph(&steps.graph, 0), "begin a graph");
  int32_t status = launch_steps(steps, batch->length, NULL);
  void *replay;
  if (!status) status = checked(driver.instantiate(&replay, steps.graph, 0), "instantiate a graph");
  if (!status) batch->replay = replay;
  int code = driver.destroy_graph(steps.graph);
  return status ? status : checked(code, "free a graph");
}

/* The driver keeps a graph that is still running until it has finished. */
static int32_t remember(gpu *gpu, batch *oldest, const launch *steps, int64_t length) {
  void *replay = oldest->replay;
  free(oldest->words);
  *oldest = (batch){malloc(length * sizeof(int64_t)), 0, ++gpu->clock, steps->faults, NULL};
  if (oldest->words) memcpy(oldest->words, steps->step, (oldest->length = length) * sizeof(int64_t));
  return replay ? checked(driver.destroy_replay(replay), "free a graph") : 0;
}

static int32_t launch_or_replay(gpu *gpu, launch steps, int64_t length) {
  batch *oldest = gpu->batches;
  for (batch *batch = gpu->batches; batch < gpu->batches + REMEMBERED_BATCHES; batch++) {
    if (batch->length == length && batch->faults == steps.faults &&
        !memcmp(batch->words, steps.step, length * sizeof(int64_t))) {
      batch->last_use = ++gpu->clock;
      if (!batch->replay) PASS_ON(build_graph(gpu, batch));
      return checked(driver.launch_replay(batch->replay, steps.stream), "launch a graph");
    }
    if (batch->last_use < oldest->last_use) oldest = batch;
  }
  PASS_ON(remember(gpu, oldest, &steps, length));
  return launch_steps(steps, length, NULL);
}

static bool is_worth_a_graph(const int64_t *words, int64_t length) {
  int count = 0;
  for (const int64_t *step = words; step < words + length && count < SHORTEST_GRAPH; step = next_step(step))
    count += step[1] > 0;
  return count == SHORTEST_GRAPH;
}

static int32_t submit(gpu *gpu, const docc_call *call, const int64_t *words, int64_t length) {
  PASS_ON(take_fault(gpu, 0));
  if (!gpu->kernels) PASS_ON(load_beside_captures(gpu, call));
  launch steps = {gpu->kernels, words, gpu->mapped_faults + fault_place(call), call->stream};
  if (call->seconds || !gpu->replays || !is_worth_a_graph(words, length))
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
