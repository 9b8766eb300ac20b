/* All that a library exports of the runtime. */
#include "runtime.h"

/* For programs that load an exported model. docc_abi.h describes these two. They do not tell
   their lengths, so new functions need a table of their own. */

DOCC_EXPORT const docc_api docc_exported = {
    .abi_version = DOCC_ABI_VERSION,
    .model = &docc_model.interface,
    .unsupported = docc_unsupported,
    .dlpack_type = docc_device_dlpack_type,
    .create = create,
    .destroy = destroy,
#ifndef DOCC_LAUNCH_ONLY
    .device = device_of,
    .threads = threads_of,
    .load_file = load_file,
    .load_memory = load_memory,
    .set_params = set_params,
    .get_params = get_params,
    .check_input = check_input,
    .forward = forward,
    .time = time_calls,
    .copy = copy_tensor,
#endif
};

#ifndef DOCC_LAUNCH_ONLY
DOCC_EXPORT const docc_session_api docc_exported_sessions = {
    .abi_version = DOCC_ABI_VERSION,
    .entry = entry_at,
    .open = open_session,
    .reset = reset,
    .call = call_entry,
    .call_into = call_into,
    .get_state = get_state,
    .set_state = set_state,
    .start_generation = start_generation,
    .next_token = next_token,
    .end_generation = end_generation,
    .seed = seed_session,
};
#endif

/* For launcher.py, whose callers have buffers of their own. It is of the same version of docc as
   the library, so these may change. */

/* What an extern needs done. A caller that is interrupted may give any result, or none at all. So
   success is what it writes down here. */
typedef struct {
  int64_t index;
  void **buffers;
  int64_t is_done;
} errand;

static int send_errand(void *serve, int64_t index, void **buffers) {
  errand it = {index, buffers, false};
  ((void (*)(errand *))serve)(&it);
  return it.is_done ? 0 : DOCC_EXTERN_FAILED;
}

/* The `context` of `settings` is the function that serves errands. */
DOCC_EXPORT docc_status docc_launch(docc_instance *self, const docc_call *settings, void **buffers,
                                    const int64_t *sizes, docc_error *error) {
  docc_call call = *settings;
  call.buffers = buffers, call.sizes = sizes, call.call_extern = send_errand;
  return launch(&self->model->kernels, &call, run_or_undo, &call, error);
}

DOCC_EXPORT docc_status docc_pack(docc_instance *self, const docc_call *settings, void **buffers,
                                  docc_error *error) {
  docc_call call = *settings;
  call.buffers = buffers;
  return pack(&self->model->kernels, &call, error);
}

#ifndef DOCC_LAUNCH_ONLY
/* Of the first entry's inputs. */
DOCC_EXPORT docc_status docc_check_shapes(const docc_tensor *inputs, docc_error *error) {
  docc_tensor outputs[docc_model.interface.output_count + 1];
  int64_t sizes[docc_model.size_count + 1];
  double values[docc_model.paths->value_count + 1];
  return solve(docc_model.paths, inputs, 0, values, sizes, outputs, error);
}
#endif

DOCC_EXPORT docc_status docc_allocate(docc_instance *self, int64_t bytes, docc_tensor *made,
                                      docc_error *error) {
  block *memory;
  TRY(new_block(place_of(self), bytes, &memory, error));
  hand_over(memory, made);
  return DOCC_OK;
}

DOCC_EXPORT docc_status docc_transfer(docc_instance *self, void *to, const void *from, int64_t bytes,
                                      int32_t inwards, docc_error *error) {
  const place *device = place_of(self);
  return transfer(inwards ? device : &HOST, to, inwards ? &HOST : device, from, bytes, error);
}

DOCC_EXPORT void docc_free_workspaces(docc_instance *self) {
  drain_pool(self->model->kernels.workspaces);
}
