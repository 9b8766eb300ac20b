/* docc_device.h over a driver, which is opened when it is first needed.

   It follows the target's driver file in one unit. The DOCC_DRIVER_ texts are those of `Vendor`. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "docc_gpu_driver.h"
#include "docc_gpu_host.h"

static _Thread_local char failure[640];

static int32_t fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure, sizeof failure, format, arguments);
  va_end(arguments);
  return DOCC_DEVICE_FAILED;
}

static int32_t checked(int code, const char *purpose) {
  if (!code) return 0;
  fail("the %s driver could not %s: %s (error %d)", DOCC_DRIVER_KIND, purpose, docc_driver_error(code), code);
  return code == DOCC_OUT_OF_MEMORY ? DOCC_DEVICE_FULL : DOCC_DEVICE_FAILED;
}

#define PASS_ON(call)            \
  do {                           \
    int32_t status_ = (call);    \
    if (status_) return status_; \
  } while (0)
#define TRY(call, purpose) PASS_ON(checked(call, purpose))

/* Opening the driver. A failure is not remembered. */

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static int device_count = -1;

/* One that the process has loaded already comes first: PyTorch's streams are of no use to another. */
static void *driver_library(void) {
  static const char *const files[] = {DOCC_DRIVER_FILES, NULL};
  const char *chosen = getenv(DOCC_DRIVER_VARIABLE);
  if (chosen && *chosen) return dlopen(chosen, RTLD_NOW);
  void *library = NULL;
  for (const char *const *file = files; *file && !library; file++)
    library = dlopen(*file, RTLD_NOW | RTLD_NOLOAD);
  for (const char *const *file = files; *file && !library; file++)
    library = dlopen(*file, RTLD_NOW);
  return library;
}

static int32_t open_driver(void) {
  void *library = driver_library();
  if (!library) return fail("found no %s driver: %s. %s", DOCC_DRIVER_KIND, dlerror(), DOCC_DRIVER_ADVICE);
  for (const docc_binding *binding = bindings; binding->name; binding++) {
    void *function = dlsym(library, binding->name);
    if (!function) return fail("the %s driver is too old: it lacks %s", DOCC_DRIVER_KIND, binding->name);
    memcpy(binding->function, &function, sizeof function);
  }
  int count;
  TRY(driver.start(0), "start");
  TRY(driver.count_devices(&count), "count the GPUs");
  device_count = count < DOCC_MOST_DEVICES ? count : DOCC_MOST_DEVICES;
  return 0;
}

int32_t docc_device_count(int32_t *count) {
  pthread_mutex_lock(&opening);
  int32_t status = device_count < 0 ? open_driver() : 0;
  *count = status ? 0 : device_count;
  pthread_mutex_unlock(&opening);
  return status;
}

const char *docc_unsupported(void) { return NULL; }
const char *docc_device_error(void) { return failure; }
const char *docc_device_kind(void) { return DOCC_DRIVER_KIND; }
int32_t docc_device_dlpack_type(void) { return DOCC_DLPACK_TYPE; }

int32_t docc_device_enter(int32_t index, int32_t *previous) {
  int32_t count;
  PASS_ON(docc_device_count(&count));
  if (index < 0 || index >= count)
    return fail("there is no device %s:%d; this machine has %d", DOCC_DRIVER_KIND, index, count);
  return checked(docc_driver_enter(index, previous), "select the GPU");
}

/* These two cannot report. What makes them fail also fails the next call that can. */
void docc_device_leave(int32_t previous) { checked(docc_driver_leave(previous), "leave the GPU"); }
void docc_device_free(void *memory, int64_t bytes) { checked(driver.free(memory), "free memory"); }

int32_t docc_device_allocate(int64_t bytes, void **memory) {
  return checked(driver.allocate(memory, bytes), "allocate memory");
}

static int32_t wait_for(void *stream) {
  return checked(driver.wait_for_stream(stream), "finish its work");
}

int32_t docc_device_copy_in(void *device, const void *host, int64_t bytes) {
  TRY(driver.copy_in(device, host, bytes, NULL), "copy to the GPU");
  return wait_for(NULL);
}

int32_t docc_device_copy_out(void *host, const void *device, int64_t bytes) {
  TRY(driver.copy_out(host, device, bytes, NULL), "copy from the GPU");
  return wait_for(NULL);
}

static int32_t time_between(void *const events[2], void *stream, int32_t (*work)(void *),
                            void *context, double *seconds) {
  float milliseconds;
  TRY(driver.record_event(events[0], stream), "start a timer");
  PASS_ON(work(context));
  TRY(driver.record_event(events[1], stream), "stop a timer");
  TRY(driver.wait_for_event(events[1]), "finish its work");
  TRY(driver.time_between(&milliseconds, events[0], events[1]), "read a timer");
  *seconds = milliseconds * 1e-3;
  return 0;
}

static int32_t time_on(void *stream, int32_t (*work)(void *), void *context, double *seconds) {
  void *events[2];
  int made = 0;
  int32_t status = 0;
  while (made < 2 && !(status = checked(driver.create_event(&events[made], 0), "make a timer"))) made++;
  if (!status) status = time_between(events, stream, work, context, seconds);
  while (made--) {
    int code = driver.destroy_event(events[made]);
    if (!status) status = checked(code, "free a timer");
  }
  return status;
}

int32_t docc_device_time(int32_t (*work)(void *), void *context, double *seconds) {
  return time_on(NULL, work, context, seconds);
}
