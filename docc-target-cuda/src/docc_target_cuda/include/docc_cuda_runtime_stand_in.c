/* For tests: as much of libcudart as PyTorch needs to keep tensors on the stand-in's GPUs.

   It follows docc_cuda_stand_in.c in one unit, and shares its memory, streams and rules. Preloaded,
   it hides the real library's functions. Any other of those fails, since it finds no real driver. */
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>

/* The runtime starts the driver, and gives a thread that has no context the first device's. */
static void start_runtime(void) {
  has_started = true;
  if (!stack.depth) stack.contexts[stack.depth++] = 1;
}

#define BY_DRIVER(function, ...) (start_runtime(), function(__VA_ARGS__))
#define ENTER_RUNTIME \
  start_runtime();    \
  ENTER(true)

static stream *stream_of(cudaStream_t handle) { return handle == cudaStreamLegacy ? NULL : (stream *)handle; }

/* Errors and versions */

cudaError_t cudaGetLastError(void) { return 0; }
cudaError_t cudaPeekAtLastError(void) { return 0; }
const char *cudaGetErrorString(cudaError_t code) { return complaint; }
cudaError_t cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}

/* NVIDIA's libraries, NVRTC among them, ask the driver for its private functions. */
int cuGetExportTable(void) { return refuse(NOT_FOUND, "the stand-in has no private functions"); }
int cuGetProcAddress_v2(void) { return cuGetExportTable(); }

/* Devices */

cudaError_t cudaGetDeviceCount(int *count) { return *count = DEVICES, 0; }
cudaError_t cudaGetDevice(int *index) { return *index = stack.depth ? current_device() : 0, 0; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = false, 0; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *all) { return *free = *all = DEVICE_BYTES, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = true, 0; }
int cuCtxGetCurrent(intptr_t *context) { return *context = current_device() + 1, 0; }

cudaError_t cudaSetDevice(int index) {
  REQUIRE(index >= 0 && index < DEVICES, "there is no device %d", index);
  start_runtime();
  return stack.contexts[stack.depth - 1] = index + 1, 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in", .major = capability() / 10, .minor = capability() % 10,
      .totalGlobalMem = DEVICE_BYTES, .multiProcessorCount = 132, .warpSize = DOCC_WARP,
      .maxThreadsPerBlock = MOST_THREADS, .maxThreadsPerMultiProcessor = 2 * MOST_THREADS,
      .maxThreadsDim = {MOST_THREADS, MOST_THREADS, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = MOST_SHARED_BYTES, .unifiedAddressing = true};
  return 0;
}

/* No mode of capture allows this. */
cudaError_t cudaDeviceSynchronize(void) {
  ENTER_RUNTIME;
  for (stream *each = streams; each; each = each->next)
    if (capture_of(each) && each->device == current_device()) return spoil(each, "a wait for the device");
  return drain(NULL);
}

/* Memory */

cudaError_t cudaMalloc(void **memory, size_t bytes) { return BY_DRIVER(allocate, memory, bytes); }
cudaError_t cudaFree(void *memory) { return memory ? BY_DRIVER(release, memory) : 0; }

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
  return BY_DRIVER(allocate_on_host, memory, bytes, flags | cudaHostAllocMapped);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *about, const void *address) {
  ENTER_RUNTIME;
  const region *found = allocation_of(address, 1);
  *about = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered};
  if (found && found->device == HOST) about->type = cudaMemoryTypeHost;
  else if (found) about->type = cudaMemoryTypeDevice, about->device = found->device;
  return 0;
}

/* A copy into pageable memory has finished when it returns. */
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t handle) {
  int code = BY_DRIVER(copy, target, source, bytes, stream_of(handle));
  return code || allocation_of(target, bytes) ? code : wait_for_stream(stream_of(handle));
}

cudaError_t cudaMemsetAsync(void *target, int byte, size_t bytes, cudaStream_t handle) {
  ENTER_RUNTIME;
  REQUIRE(allocation_of(target, bytes), "a fill leaves its allocation");
  work *item = new_work(FILL, sizeof(int64_t));
  item->target = target, item->bytes = bytes, item->words[0] = byte;
  return enqueue(stream_of(handle), item);
}

/* Streams and events */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) { return BY_DRIVER(wait_for_stream, stream_of(handle)); }
cudaError_t cudaEventSynchronize(cudaEvent_t it) { return BY_DRIVER(wait_for_event, (event *)it); }
cudaError_t cudaEventDestroy(cudaEvent_t it) { return BY_DRIVER(destroy_event, (event *)it); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *made, unsigned flags, int priority) {
  return BY_DRIVER(create_stream, (stream **)made, flags);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *made, unsigned flags) {
  return BY_DRIVER(create_event, (event **)made, flags);
}

cudaError_t cudaEventRecord(cudaEvent_t it, cudaStream_t handle) {
  return BY_DRIVER(record_event, (event *)it, stream_of(handle));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t it, cudaStream_t handle, unsigned flags) {
  return cudaEventRecord(it, handle);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t it, unsigned flags) {
  ENTER_RUNTIME;
  if (capture_of(stream_of(handle))) return spoil(stream_of(handle), "a wait for work outside the graph");
  work *item = new_work(WAIT, 0);
  item->awaited = ((event *)it)->place;
  return enqueue(stream_of(handle), item);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  ENTER_RUNTIME;
  if (capture_of(stream_of(handle))) return spoil(stream_of(handle), "a query");
  return is_reached(end_of(stream_of(handle))) ? 0 : NOT_READY;
}

cudaError_t cudaEventQuery(cudaEvent_t it) {
  ENTER_RUNTIME;
  return check_captures("a query") ?: is_reached(((event *)it)->place) ? 0 : NOT_READY;
}

/* Captures and graphs */

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return BY_DRIVER(destroy_graph, (list *)graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) { return BY_DRIVER(destroy_replay, (list *)replay); }

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return exchange_capture_mode((int *)mode);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode) {
  return BY_DRIVER(begin_capture, stream_of(handle), mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  return BY_DRIVER(end_capture, stream_of(handle), (list **)graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, enum cudaStreamCaptureStatus *status) {
  return BY_DRIVER(is_capturing, stream_of(handle), (int *)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *number, cudaGraph_t *graph,
                                     const cudaGraphNode_t **last, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  list *captured = capture_of(stream_of(handle));
  if (number && captured) *number = stream_of(handle)->capture.number;
  if (graph) *graph = (cudaGraph_t)captured;
  if (last && captured) *last = (const cudaGraphNode_t *)&captured->last;
  if (count) *count = captured && captured->first;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  REQUIRE(!nodes, "the stand-in only counts nodes");
  *count = 0;
  for (work *item = ((list *)graph)->first; item; item = item->next) ++*count;
  return 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *replay, cudaGraph_t graph, unsigned long long flags) {
  return BY_DRIVER(instantiate, (list **)replay, (list *)graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t handle) {
  return BY_DRIVER(launch_replay, (list *)replay, stream_of(handle));
}

/* PyTorch's own kernels are machine code. They are counted, and leave their results as they were. */

int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }
int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }
int __cudaLaunchKernel(void) { return docc_panel.other_launches++, 0; }

cudaError_t cudaLaunchKernel(const void *function, dim3 blocks, dim3 threads, void **arguments,
                             size_t shared_bytes, cudaStream_t handle) {
  return __cudaLaunchKernel();
}

#pragma GCC visibility pop
