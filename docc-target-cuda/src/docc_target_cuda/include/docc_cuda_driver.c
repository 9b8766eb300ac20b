/* docc_gpu_driver.h over CUDA's driver API. A device is used through its primary context, which is
   the one that PyTorch uses. The names are those that cuda.h's macros stand for. */
#include "docc_gpu_driver.h"

#define DOCC_DLPACK_TYPE 2

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
  void *kernel;
  unsigned blocks[3], threads[3], shared_bytes;
  void **arguments, **extra, *library_kernel, *context;
} docc_kernel_node;
#define DOCC_KERNEL_NODE(kernel, blocks, threads, arguments) \
  &(docc_kernel_node){kernel, {blocks, 1, 1}, {threads, 1, 1}, 0, arguments}

static struct {
  int (*describe_error)(int code, const char **text);
  int (*find_device)(int *device, int index);
  int (*retain_context)(void **context, int device);
  int (*push_context)(void *context);
  int (*pop_context)(void **context);
} own;

static const docc_binding bindings[] = {
    {&own.describe_error, "cuGetErrorString"},
    {&own.find_device, "cuDeviceGet"},
    {&own.retain_context, "cuDevicePrimaryCtxRetain"},
    {&own.push_context, "cuCtxPushCurrent_v2"},
    {&own.pop_context, "cuCtxPopCurrent_v2"},
    {&driver.start, "cuInit"},
    {&driver.count_devices, "cuDeviceGetCount"},
    {&driver.current_device, "cuCtxGetDevice"},
    {&driver.load_module, "cuModuleLoadData"},
    {&driver.unload_module, "cuModuleUnload"},
    {&driver.find_kernel, "cuModuleGetFunction"},
    {&driver.launch, "cuLaunchKernel"},
    {&driver.allocate, "cuMemAlloc_v2"},
    {&driver.free, "cuMemFree_v2"},
    {&driver.allocate_on_host, "cuMemHostAlloc"},
    {&driver.map_from_host, "cuMemHostGetDevicePointer_v2"},
    {&driver.copy_in, "cuMemcpyHtoDAsync_v2"},
    {&driver.copy_out, "cuMemcpyDtoHAsync_v2"},
    {&driver.create_stream, "cuStreamCreate"},
    {&driver.wait_for_stream, "cuStreamSynchronize"},
    {&driver.is_capturing, "cuStreamIsCapturing"},
    {&driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode"},
    {&driver.create_graph, "cuGraphCreate"},
    {&driver.add_kernel, "cuGraphAddKernelNode_v2"},
    {&driver.change_kernel, "cuGraphExecKernelNodeSetParams_v2"},
    {&driver.instantiate, "cuGraphInstantiateWithFlags"},
    {&driver.destroy_graph, "cuGraphDestroy"},
    {&driver.launch_replay, "cuGraphLaunch"},
    {&driver.destroy_replay, "cuGraphExecDestroy"},
    {&driver.create_event, "cuEventCreate"},
    {&driver.record_event, "cuEventRecord"},
    {&driver.wait_for_event, "cuEventSynchronize"},
    {&driver.time_between, "cuEventElapsedTime"}, /* Its _v2 came only with CUDA 12.8. */
    {&driver.destroy_event, "cuEventDestroy_v2"},
    {NULL, NULL},
};

static const char *docc_driver_error(int code) {
  const char *text;
  return own.describe_error(code, &text) ? "unknown error" : text;
}

/* A context is retained for good. Threads that race to be first retain the same one twice. */
static int docc_driver_enter(int index, int32_t *previous) {
  static void *contexts[DOCC_MOST_DEVICES];
  void *context = __atomic_load_n(&contexts[index], __ATOMIC_ACQUIRE);
  if (!context) {
    int device, code = own.find_device(&device, index);
    if (code || (code = own.retain_context(&context, device))) return code;
    __atomic_store_n(&contexts[index], context, __ATOMIC_RELEASE);
  }
  *previous = 0; /* The driver keeps the stack. */
  return own.push_context(context);
}

static int docc_driver_leave(int32_t previous) {
  void *context;
  return own.pop_context(&context);
}
