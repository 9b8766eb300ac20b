/* For tests: the stand-in driver of docc.testing.gpu, with the face of HIP's runtime. */

EXPORT_AS(start, hipInit);
EXPORT_AS(count_devices, hipGetDeviceCount);
EXPORT_AS(tell_device, hipGetDevice);
EXPORT_AS(load_module, hipModuleLoadData);
EXPORT_AS(unload_module, hipModuleUnload);
EXPORT_AS(find_kernel, hipModuleGetFunction);
EXPORT_AS(launch, hipModuleLaunchKernel);
EXPORT_AS(allocate, hipMalloc);
EXPORT_AS(release, hipFree);
EXPORT_AS(allocate_on_host, hipHostMalloc);
EXPORT_AS(map_from_host, hipHostGetDevicePointer);
EXPORT_AS(copy_in, hipMemcpyHtoDAsync);
EXPORT_AS(copy_out, hipMemcpyDtoHAsync);
EXPORT_AS(create_stream, hipStreamCreateWithFlags);
EXPORT_AS(wait_for_stream, hipStreamSynchronize);
EXPORT_AS(is_capturing, hipStreamIsCapturing);
EXPORT_AS(begin_capture, hipStreamBeginCapture);
EXPORT_AS(end_capture, hipStreamEndCapture);
EXPORT_AS(exchange_capture_mode, hipThreadExchangeStreamCaptureMode);
EXPORT_AS(create_graph, hipGraphCreate);
EXPORT_AS(instantiate, hipGraphInstantiateWithFlags);
EXPORT_AS(destroy_graph, hipGraphDestroy);
EXPORT_AS(launch_replay, hipGraphLaunch);
EXPORT_AS(destroy_replay, hipGraphExecDestroy);
EXPORT_AS(create_event, hipEventCreateWithFlags);
EXPORT_AS(record_event, hipEventRecord);
EXPORT_AS(wait_for_event, hipEventSynchronize);
EXPORT_AS(time_between, hipEventElapsedTime);
EXPORT_AS(destroy_event, hipEventDestroy);

typedef struct {
  unsigned blockDim[3];
  void **extra, *func;
  unsigned gridDim[3];
  void **kernelParams;
  unsigned sharedMemBytes;
} node_params;

DOCC_EMULATED int hipGraphAddKernelNode(work **node, list *graph, work *const *earlier, size_t count,
                                        const node_params *it) {
  return add_kernel(node, graph, earlier, count, it->func, it->gridDim, it->blockDim, it->sharedMemBytes,
                    it->kernelParams, it->extra);
}

DOCC_EMULATED int hipGraphExecKernelNodeSetParams(list *replay, work *node, const node_params *it) {
  return change_kernel(replay, node, it->func, it->gridDim, it->blockDim, it->sharedMemBytes, it->kernelParams,
                       it->extra);
}

static _Thread_local int selected;

static int current_device(void) { return selected; }

DOCC_EMULATED const char *hipGetErrorString(int code) { return complaint; }

DOCC_EMULATED int hipSetDevice(int index) {
  REQUIRE(index >= 0 && index < DEVICES, "there is no device %d", index);
  return selected = index, 0;
}

/* The device's name comes first, and that of its architecture a good deal later. */
DOCC_EMULATED int hipGetDeviceProperties(char *properties, int index) {
  ENTER(false);
  strcpy(properties, "stand-in");
  strcpy(properties + 396, DOCC_ARCHITECTURE ":sramecc+:xnack-");
  return 0;
}

/* Code runs only on the architecture that it was built for, which its notes name. */
static bool runs_here(const Elf64_Ehdr *header) {
  static const char target[] = "amdgcn-amd-amdhsa--" DOCC_ARCHITECTURE;
  return header->e_machine == EM_AMDGPU && memmem(header, header->e_shoff, target, strlen(target));
}

/* MFMA, from each element of a matrix to its lane and register, as AMD's Matrix Instruction
   Calculator gives it. The kernels' own account, which goes the other way, is hardware.py. */

typedef enum { FLOAT, HALF, BRAIN } format;

static inline float element(const fragments *lane, bool is_a, int k, format format) {
  docc_emulated_words registers = is_a ? lane->a : lane->b;
  return format == FLOAT ? float_of(registers[0]) : half_of(registers, k % 4, format == BRAIN);
}

static inline __attribute__((always_inline)) void mfma(void *const lanes[], format format) {
  if (DOCC_WARP != 64) stop_kernel("uses MFMA in a wave of 32");
  int depth = format == FLOAT ? 4 : 16, per_lane = depth / 4;
  float b[16][16];
  for (int k = 0; k < depth; k++)
    for (int j = 0; j < 16; j++) b[k][j] = element(lanes[16 * (k / per_lane) + j], false, k, format);
  for (int i = 0; i < 16; i++) {
    float row[16] = {0};
    for (int k = 0; k < depth; k++) {
      float a = element(lanes[16 * (k / per_lane) + i], true, k, format);
      for (int j = 0; j < 16; j++) row[j] += a * b[k][j];
    }
    for (int j = 0; j < 16; j++) ((fragments *)lanes[16 * (i / 4) + j])->c[i % 4] += row[j];
  }
}

#define INSTRUCTION(name, format)                                                                   \
  static void name(void *const lanes[]) { mfma(lanes, format); }                                    \
  DOCC_EMULATED docc_emulated_sums docc_emulated_##name(docc_emulated_sums c, docc_emulated_words a, \
                                                        docc_emulated_words b) {                    \
    return multiply_in_warp(name, (fragments){c, a, b});                                            \
  }
INSTRUCTION(mfma_16x16x4_f32, FLOAT)
INSTRUCTION(mfma_16x16x16_f16, HALF)
INSTRUCTION(mfma_16x16x16_bf16, BRAIN)
