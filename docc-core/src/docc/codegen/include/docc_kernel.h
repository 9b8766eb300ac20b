/* The calling convention of every library that docc builds. runtime/launcher.py mirrors it. */
#ifndef DOCC_KERNEL_H
#define DOCC_KERNEL_H

#include <stdbool.h>
#include <stdint.h>

#define DOCC_EXPORT __attribute__((visibility("default")))

enum { DOCC_OUT_OF_RANGE = 1, DOCC_DIVISION_BY_ZERO = 2, DOCC_EXTERN_FAILED = 3 };

typedef struct docc_call {
  void **buffers;       /* Each entry's inputs and outputs, then the packed buffers. */
  int64_t *sizes;       /* The values of the symbols. A run sets those that depend on data. */
  char *workspace;      /* Aligned to 64 bytes, and as long as the entry point asks. */
  int64_t threads;      /* At most this many. The workspace depends on it. */
  int (*call_extern)(void *context, int64_t index, void **buffers);
  void *context;
  double *seconds; /* Null, or a place for each kernel to which its time is added. */
  void *stream;    /* For devices that have them. */
  int64_t entry;   /* Which of the model's methods to run. */
  int64_t *updates; /* Null, or where `docc_run` notes how many updates in place it has begun. */
  int64_t is_unattended; /* Nobody will wait for the work, so a fault must stop the device. */
  void (*warn)(const char *text); /* Null for the standard error. */
} docc_call;

/* Each gives 0 or one of the faults above. `docc_prepare` skips packed buffers that are null. */
DOCC_EXPORT int32_t docc_prepare(const docc_call *call);
DOCC_EXPORT int32_t docc_run(const docc_call *call);
/* After a `docc_run` that has failed, with the same call: restores what that updated in place. */
DOCC_EXPORT int32_t docc_undo(const docc_call *call);
DOCC_EXPORT int64_t docc_prepare_workspace(const docc_call *call);
DOCC_EXPORT int64_t docc_run_workspace(const docc_call *call);

/* Null, or what this machine lacks. It is safe to call on any machine that can load the library. */
DOCC_EXPORT const char *docc_unsupported(void);

/* How generated code looks into a call. */
#define docc_buffer(call, position) ((call)->buffers[position])
#define docc_size(call, position) ((call)->sizes[position])
#define docc_set_size(call, position, value) ((call)->sizes[position] = (value))
#define docc_transient(call, offset) ((void *)((call)->workspace + (offset)))
#define docc_threads(call) ((call)->threads)
#define docc_entry_of(call) ((call)->entry)
#define docc_updates(call) (*(call)->updates)
#define docc_note_updates(call, count) ((call)->updates ? *(call)->updates = (count) : 0)
#define docc_given(address) ((address) != 0)
#define docc_flag(address) (*(const uint8_t *)(address) != 0)
#define docc_count(address) (*(const int64_t *)(address))
#define docc_extern(call, index, ...) \
  (call)->call_extern((call)->context, index, (void *[]){__VA_ARGS__})
#define docc_native(call, timer, name, ...) __extension__({                           \
  int name(void **buffers);                                                           \
  int32_t docc_call_native(const docc_call *, int64_t, int (*)(void **), void **);    \
  docc_call_native(call, timer, name, (void *[]){__VA_ARGS__});                       \
})

#endif
