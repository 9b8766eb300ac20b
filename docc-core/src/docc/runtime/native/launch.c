/* Runs a library's kernels on one device. Every call of a model ends here. */
#include "runtime.h"

/* How many calls in a row a workspace is kept for that is over twice as large as they need. */
enum { PATIENCE = 1000 };

typedef struct {
  place where;
  pool *workspaces;
  int64_t oversized;
} launcher;

static docc_status open_launcher(const char *device, launcher *it, docc_error *error) {
  if (docc_unsupported())
    return fail(error, DOCC_ERROR_DEVICE, "the model needs %s, which this machine lacks",
                docc_unsupported());
  if (!docc_same_kind_(device ? device : "cpu", docc_device_kind()))
    return fail(error, DOCC_ERROR_DEVICE, "this library is for \"%s\", not for \"%s\"",
                docc_device_kind(), device ? device : "cpu");
  TRY(find_place(device, &it->where, error));
  it->workspaces = new_pool(sysconf(_SC_NPROCESSORS_ONLN));
  return it->workspaces ? DOCC_OK : no_memory(sizeof(pool), "cpu", error);
}

static docc_status take_workspace(launcher *it, int64_t bytes, block **taken, docc_error *error) {
  if (__atomic_load_n(&it->oversized, __ATOMIC_RELAXED) >= PATIENCE) drain_pool(it->workspaces);
  TRY(take(it->workspaces, &it->where, bytes, MAX_BYTES, taken, error));
  if ((*taken)->bytes > 2 * bytes + 4096) __atomic_add_fetch(&it->oversized, 1, __ATOMIC_RELAXED);
  else __atomic_store_n(&it->oversized, 0, __ATOMIC_RELAXED);
  return DOCC_OK;
}

/* Waits for the work that an entry point has queued, also after a failure, so that nothing is still
   running when the caller frees its buffers. */
static int32_t finished(const docc_call *call, int32_t code) {
  int32_t late = call->is_unattended ? 0 : docc_device_finish(call);
  return code ? code : late;
}

/* A fault undoes what the call has updated in place. After a failure of the device nothing can. */
static int32_t run_or_undo(void *context) {
  docc_call *call = context;
  int64_t updates = 0;
  call->updates = &updates;
  int32_t code = finished(call, docc_run(call));
  if (code && code < DOCC_DEVICE_FAILED && updates) {
    /* Undoing an update at a bad index reports that index again. */
    int32_t undone = finished(call, docc_undo(call));
    if (undone >= DOCC_DEVICE_FAILED) code = undone;
  }
  return code;
}

/* Calls `work` on the device, and lends `call` a workspace for that time unless it has one. */
static docc_status launch(launcher *it, docc_call *call, int32_t (*work)(void *), void *context,
                          docc_error *error) {
  block *workspace = NULL;
  int32_t previous;
  TRY(enter(&it->where, &previous, error));
  docc_status status = DOCC_OK;
  if (!call->workspace && !(status = take_workspace(it, docc_run_workspace(call), &workspace, error)))
    call->workspace = workspace->data;
  if (!status) status = status_of(work(context), error);
  release_block(workspace);
  docc_device_leave(previous);
  return status;
}

/* Fills the packed buffers that are not null, and waits for that. */
static docc_status pack(const launcher *it, docc_call *call, docc_error *error) {
  block *workspace = NULL;
  int32_t previous;
  TRY(enter(&it->where, &previous, error));
  docc_status status = DOCC_OK;
  if (!call->workspace &&
      !(status = new_block(&it->where, docc_prepare_workspace(call), &workspace, error)))
    call->workspace = workspace->data;
  if (!status) status = status_of(finished(call, docc_prepare(call)), error);
  free_block(workspace);
  docc_device_leave(previous);
  return status;
}
