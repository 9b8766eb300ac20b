/* The driver, as the runtime calls it. Vendors' drivers differ in little but names.

   Each function gives 0, or a code for `docc_driver_error`. Handles and device addresses are
   pointers here; where a vendor has a 64-bit integer instead, it is passed in the same way. */
#ifndef DOCC_GPU_DRIVER_H
#define DOCC_GPU_DRIVER_H

#include <stddef.h>
#include <stdint.h>

static struct {
  int (*start)(unsigned flags);
  int (*count_devices)(int *count);
  int (*current_device)(int *index);
  int (*load_module)(void **module, const void *image);
  int (*unload_module)(void *module);
  int (*find_kernel)(void **kernel, void *module, const char *name);
  int (*launch)(void *kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                void *stream, void **arguments, void **extra);
  int (*allocate)(void **memory, size_t bytes);
  int (*free)(void *memory);
  int (*allocate_on_host)(void **memory, size_t bytes, unsigned flags);
  int (*map_from_host)(void **mapped, void *memory, unsigned flags);
  int (*copy_in)(void *device, const void *host, size_t bytes, void *stream);
  int (*copy_out)(void *host, const void *device, size_t bytes, void *stream);
  int (*create_stream)(void **stream, unsigned flags);
  int (*wait_for_stream)(void *stream);
  int (*is_capturing)(void *stream, int *status);
  int (*begin_capture)(void *stream, int mode); /* These two may be bound, and are never called. */
  int (*end_capture)(void *stream, void **graph);
  int (*exchange_capture_mode)(int *mode); /* These four are for targets with DOCC_KERNEL_NODE. */
  int (*create_graph)(void **graph, unsigned flags);
  int (*add_kernel)(void **node, void *graph, void *const *earlier, size_t count, const void *kernel_node);
  int (*change_kernel)(void *replay, void *node, const void *kernel_node);
  int (*instantiate)(void **replay, void *graph, unsigned long long flags);
  int (*destroy_graph)(void *graph);
  int (*launch_replay)(void *replay, void *stream);
  int (*destroy_replay)(void *replay);
  int (*create_event)(void **event, unsigned flags);
  int (*record_event)(void *event, void *stream);
  int (*wait_for_event)(void *event);
  int (*time_between)(float *milliseconds, void *start, void *end);
  int (*destroy_event)(void *event);
} driver;

/* The vendors agree on these values too. */
enum {
  DOCC_OUT_OF_MEMORY = 2,
  DOCC_HOST_MAPPED = 2,
  DOCC_STREAM_NON_BLOCKING = 1,
  DOCC_CAPTURE_RELAXED = 2,
};

typedef struct {
  void *function; /* Points to the pointer that is to hold it. */
  const char *name;
} docc_binding;

/* A target's file defines these, DOCC_DLPACK_TYPE, and `bindings`: a list that ends with a null.
   To have calls replayed, it also defines DOCC_KERNEL_NODE(kernel, blocks, threads, arguments),
   which gives the address of what `add_kernel` takes. It may define DOCC_MOST_CHANGES: after that
   many calls of `change_kernel`, a graph is built anew. */
static const char *docc_driver_error(int code);
static int docc_driver_enter(int index, int32_t *previous);
static int docc_driver_leave(int32_t previous);

enum { DOCC_MOST_DEVICES = 64 };

#endif
