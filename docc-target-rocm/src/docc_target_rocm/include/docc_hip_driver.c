/* docc_gpu_driver.h over HIP's runtime. */
#include "docc_gpu_driver.h"

#define DOCC_DLPACK_TYPE 10

/* hipKernelNodeParams. A kernel that is no registered host function is taken for a module's. */
typedef struct {
  unsigned threads[3];
  void **extra, *kernel;
  unsigned blocks[3];
  void **arguments;
  unsigned shared_bytes;
} docc_kernel_node;
#define DOCC_KERNEL_NODE(kernel, blocks, threads, arguments) \
  &(docc_kernel_node){{threads, 1, 1}, NULL, kernel, {blocks, 1, 1}, arguments}

/* Each change of a node takes new device memory for its arguments, which HIP frees only with the graph. */
#define DOCC_MOST_CHANGES 4096

static struct {
  const char *(*describe_error)(int code);
  int (*select_device)(int index);
} own;

static const docc_binding bindings[] = {
    {&own.describe_error, "hipGetErrorString"},
    {&own.select_device, "hipSetDevice"},
    {&driver.start, "hipInit"},
    {&driver.count_devices, "hipGetDeviceCount"},
    {&driver.current_device, "hipGetDevice"},
    {&driver.load_module, "hipModuleLoadData"},
    {&driver.unload_module, "hipModuleUnload"},
    {&driver.find_kernel, "hipModuleGetFunction"},
    {&driver.launch, "hipModuleLaunchKernel"},
    {&driver.allocate, "hipMalloc"},
    {&driver.free, "hipFree"},
    {&driver.allocate_on_host, "hipHostMalloc"},
    {&driver.map_from_host, "hipHostGetDevicePointer"},
    {&driver.copy_in, "hipMemcpyHtoDAsync"},
    {&driver.copy_out, "hipMemcpyDtoHAsync"},
    {&driver.create_stream, "hipStreamCreateWithFlags"},
    {&driver.wait_for_stream, "hipStreamSynchronize"},
    {&driver.is_capturing, "hipStreamIsCapturing"},
    {&driver.exchange_capture_mode, "hipThreadExchangeStreamCaptureMode"},
    {&driver.create_graph, "hipGraphCreate"},
    {&driver.add_kernel, "hipGraphAddKernelNode"},
    {&driver.change_kernel, "hipGraphExecKernelNodeSetParams"},
    {&driver.instantiate, "hipGraphInstantiateWithFlags"},
    {&driver.destroy_graph, "hipGraphDestroy"},
    {&driver.launch_replay, "hipGraphLaunch"},
    {&driver.destroy_replay, "hipGraphExecDestroy"},
    {&driver.create_event, "hipEventCreateWithFlags"},
    {&driver.record_event, "hipEventRecord"},
    {&driver.wait_for_event, "hipEventSynchronize"},
    {&driver.time_between, "hipEventElapsedTime"},
    {&driver.destroy_event, "hipEventDestroy"},
    {NULL, NULL},
};

static const char *docc_driver_error(int code) { return own.describe_error(code); }

static int docc_driver_enter(int index, int32_t *previous) {
  int code = driver.current_device(previous);
  return code ? code : own.select_device(index);
}

static int docc_driver_leave(int32_t previous) { return own.select_device(previous); }
