/* What the runtime needs from the memory that its kernels use.

   A target with memory of its own defines these functions in each library that it builds. For a
   target whose `device` is "cpu", docc links in its own, from runtime/native/host_device.c.
   Any thread may call any of them. All work goes to the default stream. */
#ifndef DOCC_DEVICE_H
#define DOCC_DEVICE_H

#include "docc_kernel.h"

/* Functions here, and the entry points of docc_kernel.h, may give these beside 0 and the faults. */
enum { DOCC_DEVICE_FAILED = 4, DOCC_DEVICE_FULL = 5 };

/* Why this thread last got one of those two, such as a missing driver. Never null. */
DOCC_EXPORT const char *docc_device_error(void);

/* What users call the device: "cpu", or else the target's name. Needs no driver. */
DOCC_EXPORT const char *docc_device_kind(void);

/* The DLDeviceType of its memory, for DLPack. Needs no driver. */
DOCC_EXPORT int32_t docc_device_dlpack_type(void);

/* Opens the driver if that is still to do. */
DOCC_EXPORT int32_t docc_device_count(int32_t *count);

/* Makes a device this thread's current one, until `docc_device_leave` gets `*previous` back.
   Everything below, and the entry points, are called only between the two. Pairs may nest. */
DOCC_EXPORT int32_t docc_device_enter(int32_t index, int32_t *previous);
DOCC_EXPORT void docc_device_leave(int32_t previous);

/* `bytes` is positive. The memory is aligned to 64 bytes at least. One library may use, and free,
   what another of the same kind has allocated. Freeing waits for work that uses the memory. */
DOCC_EXPORT int32_t docc_device_allocate(int64_t bytes, void **memory);
DOCC_EXPORT void docc_device_free(void *memory, int64_t bytes);

/* Each follows the work queued before it, and has finished when it returns. `bytes` is positive. */
DOCC_EXPORT int32_t docc_device_copy_in(void *device, const void *host, int64_t bytes);
DOCC_EXPORT int32_t docc_device_copy_out(void *host, const void *device, int64_t bytes);

/* Waits for the work that `call` has queued. Gives a fault of its kernels that the entry point
   returned too early to know. */
DOCC_EXPORT int32_t docc_device_finish(const docc_call *call);

/* Calls `work` once, waits for what that has queued, and gives the time which the device took by
   its own clock. If `work` gives other than 0, that is the result. */
DOCC_EXPORT int32_t docc_device_time(int32_t (*work)(void *), void *context, double *seconds);

#endif
