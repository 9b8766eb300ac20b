/* What the generated host code of a GPU library sees of its runtime. */
#ifndef DOCC_GPU_HOST_H
#define DOCC_GPU_HOST_H

#include "docc_device.h"
#include "docc_math.h"

#define DOCC_ALIGNED

/* The kernels of a batch share one scratch area, whatever threads the host has. */
#undef docc_threads
#define docc_threads(call) 1

/* Device code that is loaded as a whole. Its source is there for tools. */
typedef struct {
  const void *code;
  const char *source;
} docc_image;

typedef struct {
  const char *name;
  int32_t image, threads;
  int32_t pointers, sizes; /* Its arguments in a step. Each has eight bytes. */
  bool reports;            /* Whether it takes a docc_faults after those. */
  int32_t plain, check;    /* -1, or the kernel to run instead if the kernel `check` reports. */
} docc_kernel;

typedef struct {
  const char *architecture;
  const docc_image *images;
  const docc_kernel *kernels;
  int32_t image_count, kernel_count;
} docc_gpu_code;

/* Generated. */
DOCC_EXPORT extern const docc_gpu_code docc_code;

/* Where kernels leave a fault. If no caller will come to look, `is_fatal` makes them abort too. */
typedef struct {
  int32_t fault, is_fatal;
} docc_faults;

/* A batch is a list of words. Each step is a kernel, its blocks, its timer and its arguments. */
enum { DOCC_STEP_HEAD = 3 };
#define docc_word(address) ((int64_t)(address))
#define docc_step(place, ...) \
  __builtin_memcpy(place, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

/* Queues a batch on the call's stream. */
int32_t docc_submit(const docc_call *call, const int64_t *words, int64_t length);

/* Waits for the stream. Gives the bool at `address`, or a status with its sign turned. */
int32_t docc_read_flag(const docc_call *call, const void *address);

#endif
