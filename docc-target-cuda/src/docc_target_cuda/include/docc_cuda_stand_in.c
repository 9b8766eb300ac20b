/* For tests: the stand-in driver of docc.testing.gpu, with the face of NVIDIA's. */

EXPORT_AS(start, cuInit);
EXPORT_AS(count_devices, cuDeviceGetCount);
EXPORT_AS(tell_device, cuCtxGetDevice);
EXPORT_AS(load_module, cuModuleLoadData);
EXPORT_AS(unload_module, cuModuleUnload);
EXPORT_AS(find_kernel, cuModuleGetFunction);
EXPORT_AS(launch, cuLaunchKernel);
EXPORT_AS(allocate, cuMemAlloc_v2);
EXPORT_AS(release, cuMemFree_v2);
EXPORT_AS(allocate_on_host, cuMemHostAlloc);
EXPORT_AS(map_from_host, cuMemHostGetDevicePointer_v2);
EXPORT_AS(copy_in, cuMemcpyHtoDAsync_v2);
EXPORT_AS(copy_out, cuMemcpyDtoHAsync_v2);
EXPORT_AS(create_stream, cuStreamCreate);
EXPORT_AS(wait_for_stream, cuStreamSynchronize);
EXPORT_AS(is_capturing, cuStreamIsCapturing);
EXPORT_AS(begin_capture, cuStreamBeginCapture_v2);
EXPORT_AS(end_capture, cuStreamEndCapture);
EXPORT_AS(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
EXPORT_AS(create_graph, cuGraphCreate);
EXPORT_AS(instantiate, cuGraphInstantiateWithFlags);
EXPORT_AS(destroy_graph, cuGraphDestroy);
EXPORT_AS(launch_replay, cuGraphLaunch);
EXPORT_AS(destroy_replay, cuGraphExecDestroy);
EXPORT_AS(create_event, cuEventCreate);
EXPORT_AS(record_event, cuEventRecord);
EXPORT_AS(wait_for_event, cuEventSynchronize);
EXPORT_AS(time_between, cuEventElapsedTime);
EXPORT_AS(destroy_event, cuEventDestroy_v2);

typedef struct {
  void *func;
  unsigned gridDim[3], blockDim[3], sharedMemBytes;
  void **kernelParams, **extra, *kern, *ctx;
} node_params;

DOCC_EMULATED int cuGraphAddKernelNode_v2(work **node, list *graph, work *const *earlier, size_t count,
                                          const node_params *it) {
  return add_kernel(node, graph, earlier, count, it->func, it->gridDim, it->blockDim, it->sharedMemBytes,
                    it->kernelParams, it->extra);
}

DOCC_EMULATED int cuGraphExecKernelNodeSetParams_v2(list *replay, work *node, const node_params *it) {
  return change_kernel(replay, node, it->func, it->gridDim, it->blockDim, it->sharedMemBytes, it->kernelParams,
                       it->extra);
}

/* A context is the number of its device, plus one. */
static _Thread_local struct {
  intptr_t contexts[16];
  int depth;
} stack;

static int current_device(void) { return stack.depth ? stack.contexts[stack.depth - 1] - 1 : -1; }

DOCC_EMULATED int cuGetErrorString(int code, const char **text) { return *text = complaint, 0; }

DOCC_EMULATED int cuDriverGetVersion(int *version) { return *version = 99000, 0; } /* Newer than any NVRTC. */

DOCC_EMULATED int cuDeviceGet(int *device, int index) {
  ENTER(false);
  REQUIRE(has_started && index >= 0 && index < DEVICES, "there is no device %d", index);
  return *device = index, 0;
}

static int capability(void) { return atoi(DOCC_ARCHITECTURE + strlen("sm_")); }

DOCC_EMULATED int cuDeviceGetAttribute(int *value, int attribute, int device) {
  ENTER(false);
  REQUIRE(attribute == 75 || attribute == 76, "the stand-in knows only its compute capability");
  return *value = attribute == 75 ? capability() / 10 : capability() % 10, 0;
}

DOCC_EMULATED int cuDevicePrimaryCtxRetain(void **context, int device) {
  ENTER(false);
  return *context = (void *)(intptr_t)(device + 1), 0;
}

DOCC_EMULATED int cuCtxPushCurrent_v2(void *context) {
  ENTER(false);
  REQUIRE(context && stack.depth < 16, "contexts are pushed and not popped");
  return stack.contexts[stack.depth++] = (intptr_t)context, 0;
}

DOCC_EMULATED int cuCtxPopCurrent_v2(void **context) {
  REQUIRE(stack.depth, "no context was pushed");
  return *context = (void *)stack.contexts[--stack.depth], 0;
}

/* A cubin runs on later GPUs of its generation. Its architecture has moved within the flags. */
static bool runs_here(const Elf64_Ehdr *header) {
  int built = (header->e_ident[EI_ABIVERSION] >= 8 ? header->e_flags >> 8 : header->e_flags) & 0xff;
  return header->e_machine == EM_CUDA && built / 10 == capability() / 10 && built <= capability();
}

/* ldmatrix: threads 8 i to 8 i + 7 give the rows of matrix i, and four threads share each row. */

typedef struct {
  const uint32_t *row;
  docc_emulated_words registers;
} matrix_load;

static void load_matrices(void *const lanes[32]) {
  for (int matrix = 0; matrix < 4; matrix++)
    for (int row = 0; row < 8; row++)
      for (int pair = 0; pair < 4; pair++)
        ((matrix_load *)lanes[4 * row + pair])->registers[matrix] = ((matrix_load *)lanes[8 * matrix + row])->row[pair];
}

/* With .trans, each matrix is read by columns: four threads share a column. */
static void load_transposed(void *const lanes[32]) {
  for (int matrix = 0; matrix < 4; matrix++)
    for (int row = 0; row < 8; row++)
      for (int column = 0; column < 8; column++) {
        uint32_t element = ((matrix_load *)lanes[8 * matrix + row])->row[column / 2] >> column % 2 * 16 & 0xffff;
        ((matrix_load *)lanes[4 * column + row / 2])->registers[matrix] |= element << row % 2 * 16;
      }
}

DOCC_EMULATED docc_emulated_words docc_emulated_ldmatrix_x4(const void *row, bool is_transposed) {
  matrix_load own = {row};
  touch(row, 16, 16, false);
  meet_warp(is_transposed ? load_transposed : load_matrices, &own);
  return own.registers;
}

/* cp.async: the bytes may arrive at any time until the thread has waited for their group. So the
   target counts as written both at the start and at the end, and holds NaN in between. */

enum { MOST_COPIES = 128 };

static struct {
  int64_t block_epoch, groups;
  int count;
  struct {
    void *target;
    int64_t group;
    char bytes[16];
  } copies[MOST_COPIES];
} in_flight[MOST_THREADS];

static __typeof__(*in_flight) *own_copies(void) {
  __typeof__(*in_flight) *own = &in_flight[running.thread];
  if (own->block_epoch != running.first_epoch) own->block_epoch = running.first_epoch, own->count = 0;
  return own;
}

DOCC_EMULATED void ptx_cp_async_16(void *target, const void *source, int bytes) {
  __auto_type own = own_copies();
  if (own->count == MOST_COPIES) stop_kernel("has more copies under way than the stand-in can hold");
  __auto_type copy = &own->copies[own->count++];
  touch(source, bytes, 16, false);
  touch(target, 16, 16, true);
  *copy = (__typeof__(*copy)){memset(target, 0xff, 16), own->groups};
  memcpy(copy->bytes, source, bytes);
}

DOCC_EMULATED void ptx_cp_async_commit_group(void) { own_copies()->groups++; }

DOCC_EMULATED void docc_emulated_wait_group(int pending) {
  __auto_type own = own_copies();
  int done = 0;
  for (; done < own->count && own->copies[done].group < own->groups - pending; done++) {
    touch_from(NULL, own->copies[done].target, 16, 16, true);
    memcpy(own->copies[done].target, own->copies[done].bytes, 16);
  }
  memmove(own->copies, own->copies + done, (own->count -= done) * sizeof *own->copies);
}

/* mma.sync, element by element as the PTX ISA gives it. The kernels' own account is hardware.py. */

static void accumulate(void *const lanes[32], float a[16][16], float b[16][8], int depth) {
  float product[16][8] = {{0}};
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < depth; k++)
      for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < 32; lane++) {
    int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 4; i++)
      ((fragments *)lanes[lane])->c[i] += product[i < 2 ? group : group + 8][member * 2 + (i & 1)];
  }
}

static void m16n8k8_tf32(void *const lanes[32]) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; lane++) {
    const fragments *own = lanes[lane];
    int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 4; i++)
      a[i == 0 || i == 2 ? group : group + 8][i < 2 ? member : member + 4] = float_of(own->a[i] & ~0x1fffu);
    for (int i = 0; i < 2; i++) b[i == 0 ? member : member + 4][group] = float_of(own->b[i] & ~0x1fffu);
  }
  accumulate(lanes, a, b, 8);
}

static void m16n8k16(void *const lanes[32], bool is_brain) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; lane++) {
    const fragments *own = lanes[lane];
    int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 8; i++) {
      int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half_of(own->a, i, is_brain);
    }
    for (int i = 0; i < 4; i++) b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half_of(own->b, i, is_brain);
  }
  accumulate(lanes, a, b, 16);
}

static void m16n8k16_f16(void *const lanes[32]) { m16n8k16(lanes, false); }
static void m16n8k16_bf16(void *const lanes[32]) { m16n8k16(lanes, true); }

#define INSTRUCTION(name)                                                                           \
  DOCC_EMULATED docc_emulated_sums docc_emulated_##name(docc_emulated_sums c, docc_emulated_words a, \
                                                        docc_emulated_words b) {                    \
    return multiply_in_warp(name, (fragments){c, a, b});                                            \
  }
INSTRUCTION(m16n8k8_tf32)
INSTRUCTION(m16n8k16_f16)
INSTRUCTION(m16n8k16_bf16)
