/* Calls a user's C kernel. Only libraries that have one link this. */
#include <time.h>

#include "docc_kernel.h"

int32_t docc_call_native(const docc_call *call, int64_t timer, int (*kernel)(void **),
                         void **buffers) {
  if (!call->seconds || timer < 0) return kernel(buffers);
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  int32_t status = kernel(buffers);
  clock_gettime(CLOCK_MONOTONIC, &end);
  call->seconds[timer] += (end.tv_sec - start.tv_sec) + 1e-9 * (end.tv_nsec - start.tv_nsec);
  return status;
}
