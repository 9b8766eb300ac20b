/* A model on one device, and the table through which programs reach it. */
#include "runtime.h"

/* A loop holds its last output while it makes the next, and a few threads may do so. */
enum { IDLE_OUTPUTS = 4 };

struct docc_instance {
  place where;
  int64_t threads;
  weights *current;
  pool *workspaces; /* As many as there have been calls at once. */
  pool *outputs[];
};

static void destroy(docc_instance *self) {
  for (int64_t o = 0; o < model.interface.output_count; o++) close_pool(self->outputs[o]);
  close_pool(self->workspaces), release_weights(self->current), free(self);
}

static docc_status create(const char *device, docc_instance **made, docc_error *error) {
  if (docc_unsupported())
    return fail(error, DOCC_ERROR_DEVICE, "this machine lacks %s", docc_unsupported());
  if (!docc_same_kind_(device ? device : "cpu", docc_device_kind()))
    return fail(error, DOCC_ERROR_DEVICE, "this library is for \"%s\", not for \"%s\"",
                docc_device_kind(), device ? device : "cpu");
  place where;
  TRY(find_place(device, &where, error));
  docc_instance *self = calloc(1, sizeof *self + model.interface.output_count * sizeof(pool *));
  if (!self) return no_memory(sizeof *self, "cpu", error);
  self->where = where;
  self->threads = where.is_host ? default_threads() : 1;
  bool whole = (self->workspaces = new_pool(INT32_MAX));
  for (int64_t o = 0; o < model.interface.output_count; o++)
    whole &= (self->outputs[o] = new_pool(IDLE_OUTPUTS)) != NULL;
  if (!whole) return destroy(self), no_memory(sizeof(pool), "cpu", error);
  *made = self;
  return DOCC_OK;
}

static const char *device_of(const docc_instance *self) { return self->where.name; }

static int64_t threads_of(docc_instance *self, int64_t count) {
  if (count > 0 && self->where.is_host)
    __atomic_store_n(&self->threads, at_most(count, MAX_THREADS), __ATOMIC_RELAXED);
  return __atomic_load_n(&self->threads, __ATOMIC_RELAXED);
}

/* Weights */

static weights *current_weights(docc_instance *self) {
  lock();
  weights *held = retain(self->current);
  unlock();
  return held;
}

static docc_status no_weights(docc_error *error) {
  return fail(error, DOCC_ERROR_INPUT, "the model has no weights yet");
}

static docc_status start_offers(source *from, docc_error *error) {
  from->offers = calloc(model.name_count + 1, sizeof *from->offers);
  return from->offers ? DOCC_OK : no_memory(sizeof *from->offers, "cpu", error);
}

/* Ends what `start_offers` began. `status` tells how the offers went. */
static docc_status adopt(docc_instance *self, source *from, docc_status status, docc_error *error) {
  weights *old = current_weights(self), *fresh = NULL;
  if (!status) status = new_weights(from, old, &self->where, threads_of(self, 0), &fresh, error);
  release_weights(old), free(from->offers);
  if (status) return status;
  lock();
  old = self->current, self->current = fresh;
  unlock();
  release_weights(old);
  return DOCC_OK;
}

static docc_status load_file(docc_instance *self, const char *path, docc_error *error) {
  struct stat about;
  FILE *file = NULL;
  TRY(docc_open_file_(path, &file, &about, error));
  source from = {path, DOCC_ERROR_FILE, fileno(file)};
  docc_status status = start_offers(&from, error);
  status = adopt(self, &from, status ? status : offer_file(&from, about.st_size, error), error);
  fclose(file);
  return status;
}

static docc_status load_memory(docc_instance *self, const void *bytes, int64_t length,
                               docc_error *error) {
  source from = {"the weights file in memory", DOCC_ERROR_FILE, -1, .memory = bytes};
  TRY(start_offers(&from, error));
  return adopt(self, &from, offer_file(&from, bytes ? length : 0, error), error);
}

static docc_status set_params(docc_instance *self, const char *const *names,
                              const docc_tensor *values, int64_t count, docc_error *error) {
  source from = {"new weights", DOCC_ERROR_INPUT, -1};
  TRY(start_offers(&from, error));
  return adopt(self, &from, offer_tensors(&from, names, values, count, error), error);
}

static docc_status get_params(docc_instance *self, docc_tensor *values, docc_error *error) {
  weights *held = current_weights(self);
  if (!held) return no_weights(error);
  for (int64_t p = 0, offset = 0; p < model.interface.param_count; offset += room_for(p++)) {
    values[p] = tensor_like(&model.interface.params[p]);
    values[p].data = held->originals->data + offset;
    values[p].release = release_weights, values[p].owner = retain(held);
  }
  release_weights(held);
  return DOCC_OK;
}

/* Calls */

typedef struct {
  docc_call call;
  int64_t repeats;
  weights *held;
  block *workspace;
  docc_tensor *outputs;
  double *values;
  int64_t *symbols;
} frame;

static frame *new_frame(void) {
  size_t outputs = model.interface.output_count * sizeof(docc_tensor);
  size_t words = model.step_count + model.symbol_count + buffer_count();
  frame *fresh = calloc(1, sizeof *fresh + outputs + 8 * words);
  if (!fresh) return NULL;
  fresh->outputs = (docc_tensor *)(fresh + 1);
  fresh->values = (double *)(fresh->outputs + model.interface.output_count);
  fresh->call.sizes = fresh->symbols = (int64_t *)(fresh->values + model.step_count);
  fresh->call.buffers = (void **)(fresh->symbols + model.symbol_count);
  return fresh;
}

static void free_frame(frame *old) {
  for (int64_t o = 0; o < model.interface.output_count; o++) docc_release(&old->outputs[o]);
  release_block(old->workspace), release_weights(old->held), free(old);
}

static docc_status check_device(const docc_instance *self, const char *name, const char *device,
                                docc_error *error) {
  place where;
  if (parse_place(device, &where) && !strcmp(where.name, self->where.name)) return DOCC_OK;
  device = device ? device : "cpu";
  return fail(error, DOCC_ERROR_INPUT, "input \"%s\" is on %s, but the model is on %s. Move the "
              "input with .to(\"%s\"), or the model with .to(\"%s\").", name, device,
              self->where.name, self->where.name, device);
}

static docc_status fill_frame(docc_instance *self, frame *it, const docc_tensor *inputs,
                              docc_error *error) {
  const docc_interface *face = &model.interface;
  for (int64_t i = 0; i < face->input_count; i++)
    TRY(check_device(self, face->inputs[i].name, inputs[i].device, error));
  TRY(solve(inputs, it->values, it->symbols, it->outputs, error));
  if (!(it->held = current_weights(self))) return no_weights(error);
  it->call.threads = threads_of(self, 0);
  TRY(take(self->workspaces, &self->where, docc_run_workspace(&it->call), MAX_BYTES, &it->workspace,
           error));
  it->call.workspace = it->workspace->data;

  memcpy(it->call.buffers, it->held->buffers, buffer_count() * sizeof(void *));
  for (int64_t i = 0; i < face->input_count; i++)
    it->call.buffers[model.inputs[i].buffer] = inputs[i].data;
  for (int64_t o = 0; o < face->output_count; o++) {
    block *memory;
    int64_t bytes = bytes_of(&it->outputs[o]);
    TRY(take(self->outputs[o], &self->where, bytes, 2 * bytes + 4096, &memory, error));
    hand_over(memory, &it->outputs[o]);
    it->call.buffers[model.outputs[o].buffer] = memory->data;
  }
  return DOCC_OK;
}

static int32_t run_repeatedly(void *context) {
  frame *it = context;
  int32_t code = 0;
  for (int64_t n = 0; n < it->repeats && !code; n++) code = docc_run(&it->call);
  return code;
}

/* `outputs` and `seconds` may be null. */
static docc_status execute(docc_instance *self, const docc_tensor *inputs, int64_t input_count,
                           int64_t repeats, docc_tensor *outputs, double *seconds,
                           docc_error *error) {
  const docc_interface *face = &model.interface;
  TRY(check_count("input", face->inputs, face->input_count, input_count, error));
  frame *it = new_frame();
  if (!it) return no_memory(sizeof *it, "cpu", error);
  it->repeats = repeats;
  int32_t previous;
  docc_status status = enter(&self->where, &previous, error);
  if (status) return free_frame(it), status;
  if (!(status = fill_frame(self, it, inputs, error))) {
    int32_t code = seconds ? docc_device_time(run_repeatedly, it, seconds) : run_repeatedly(it);
    status = status_of(code ? code : docc_device_finish(&it->call), error);
  }
  for (int64_t o = 0; !status && outputs && o < face->output_count; o++)
    outputs[o] = it->outputs[o], it->outputs[o].release = NULL;
  free_frame(it);
  docc_device_leave(previous);
  return status;
}

static docc_status forward(docc_instance *self, const docc_tensor *inputs, int64_t input_count,
                           docc_tensor *outputs, int64_t output_count, docc_error *error) {
  const docc_interface *face = &model.interface;
  TRY(check_count("output", face->outputs, face->output_count, output_count, error));
  return execute(self, inputs, input_count, 1, outputs, NULL, error);
}

static docc_status time_calls(docc_instance *self, const docc_tensor *inputs, int64_t input_count,
                              int64_t calls, double *seconds, docc_error *error) {
  return execute(self, inputs, input_count, calls, NULL, seconds, error);
}

DOCC_EXPORT const docc_api docc_exported = {
    .abi_version = DOCC_ABI_VERSION,
    .model = &model.interface,
    .unsupported = docc_unsupported,
    .dlpack_type = docc_device_dlpack_type,
    .create = create,
    .destroy = destroy,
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
};
