/* docc_device.h for the targets that compute in the host's memory. */
#include <time.h>

#include "runtime.h"

const char *docc_device_error(void) { return "the host has too little memory"; }
const char *docc_device_kind(void) { return "cpu"; }
int32_t docc_device_dlpack_type(void) { return 1; }
int32_t docc_device_count(int32_t *count) { return *count = 1, 0; }
int32_t docc_device_enter(int32_t index, int32_t *previous) { return *previous = 0; }
void docc_device_leave(int32_t previous) {}
int32_t docc_device_finish(const docc_call *call) { return 0; }

int32_t docc_device_allocate(int64_t bytes, void **memory) {
  return (*memory = host_allocate(bytes)) ? 0 : DOCC_DEVICE_FULL;
}

void docc_device_free(void *memory, int64_t bytes) { host_free(memory, bytes); }

int32_t docc_device_copy_in(void *device, const void *host, int64_t bytes) {
  return memcpy(device, host, bytes), 0;
}

int32_t docc_device_copy_out(void *host, const void *device, int64_t bytes) {
  return memcpy(host, device, bytes), 0;
}

int32_t docc_device_time(int32_t (*work)(void *), void *context, double *seconds) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  int32_t status = work(context);
  clock_gettime(CLOCK_MONOTONIC, &end);
  *seconds = (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
  return status;
}
