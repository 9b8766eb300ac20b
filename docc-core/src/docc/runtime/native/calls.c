/* One call of an entry: checks its inputs, finds memory for all that it writes, and launches it. */
#include "runtime.h"

typedef struct {
  docc_instance *session;
  const entry_tables *entry;
  const docc_request *request;
  void *const *addresses; /* Of the inputs and outputs, if the caller has memory for both. */
  int64_t repeats;
  double *seconds; /* Where to put the time of all repeats, if anywhere. */

  docc_call call;
  weights *held;
  block *copies; /* Of inputs, as a list. */
  docc_tensor *outputs;
  double *values; /* What the entry's `solve` gives. */
} frame;

static const entry_tables *first_path(int64_t entry) {
  return &docc_model.paths[docc_model.first_paths[entry]];
}

static const docc_entry *entry_at(int64_t position) {
  bool exists = position >= 0 && position < docc_model.entry_count;
  return exists ? &first_path(position)->described : NULL;
}

static docc_status check_request(const docc_request *request, docc_error *error) {
  const docc_entry *entry = entry_at(request->entry);
  if (!entry) return fail(error, DOCC_ERROR_INPUT, "the model has no entry %" PRId64, request->entry);
  const docc_interface *face = &entry->interface;
  TRY(check_count("output", face->outputs, face->output_count, request->output_count, error));
  TRY(check_count("input", face->inputs, face->input_count, request->input_count, error));
  if (request->by_name || !entry->by_name_only) return DOCC_OK;
  return fail(error, DOCC_ERROR_INPUT, "give the inputs by name: %s. The model was exported with "
              "them in an order that may not be that of its `%s`.",
              names_of(face->inputs, face->input_count).text, entry->name);
}

static docc_status check_device(const place *wanted, const char *name, const char *device,
                                docc_error *error) {
  place where;
  if (parse_place(device, &where) && !strcmp(where.name, wanted->name)) return DOCC_OK;
  device = device ? device : "cpu";
  return fail(error, DOCC_ERROR_INPUT, "input \"%s\" is on %s, but the model is on %s. Move the "
              "input with .to(\"%s\"), or the model with .to(\"%s\").", name, device, wanted->name,
              wanted->name, device);
}

/* A device's kernels may read 16 bytes at once, and a view such as `batch[1:2]` starts anywhere. */
static docc_status align_input(frame *it, void **data, int64_t bytes, docc_error *error) {
  const place *where = place_of(it->session);
  block *copy;
  if (where->is_host || (uintptr_t)*data % 16 == 0) return DOCC_OK;
  TRY(new_copy(where, where, *data, bytes, &copy, error));
  copy->next = it->copies, it->copies = copy, *data = copy->data;
  return DOCC_OK;
}

static docc_status bind_inputs(frame *it, docc_error *error) {
  const docc_interface *face = &it->entry->described.interface;
  for (int64_t i = 0; i < face->input_count; i++) {
    const docc_tensor *input = &it->request->inputs[i];
    void *data = it->addresses ? it->addresses[i] : input->data;
    TRY(check_device(place_of(it->session), face->inputs[i].name, input->device, error));
    TRY(check_address(&face->inputs[i], input, data, error));
    TRY(align_input(it, &data, bytes_of(input), error));
    it->call.buffers[it->entry->inputs[i].buffer] = data;
  }
  return DOCC_OK;
}

static docc_status bind_outputs(frame *it, docc_error *error) {
  const docc_interface *face = &it->entry->described.interface;
  for (int64_t o = 0; o < face->output_count; o++) {
    docc_tensor *output = &it->outputs[o];
    int64_t bytes = bytes_of(output);
    if (it->addresses) {
      const docc_tensor *room = &it->request->outputs[o];
      TRY(check_device(place_of(it->session), face->outputs[o].name, room->device, error));
      if (bytes != bytes_of(room) || it->entry->measured_extent_count)
        return fail(error, DOCC_ERROR_INPUT, "expected room for %s", describe(output).text);
      output->data = it->addresses[face->input_count + o];
    } else {
      block *memory;
      pool *idle = it->session->model->outputs[it->entry->first_output + o];
      TRY(take(idle, place_of(it->session), bytes, 2 * bytes + 4096, &memory, error));
      hand_over(memory, output);
    }
    it->call.buffers[it->entry->outputs[o].buffer] = output->data;
  }
  return DOCC_OK;
}

/* All state that grows has this many rows. */
static int64_t rows_of_state(const frame *it) {
  for (int64_t s = 0; s < it->entry->state_count; s++) {
    int64_t param = it->entry->states[s].param;
    if (capacity_of(param)) return it->session->states[param].rows;
  }
  return 0;
}

static docc_status start_state(frame *it, int64_t param, docc_error *error) {
  if (place_of(it->session)->is_host && is_zero(it->held, param) && !capacity_of(param))
    return new_zeros(param_bytes(param), &it->session->states[param].now, error);
  TRY(fill_state(it->session, param, &HOST, it->held->originals[param], 0, error));
  return put_originals_aside(it->held), DOCC_OK;
}

static docc_status bind_states(frame *it, docc_error *error) {
  for (int64_t s = 0; s < it->entry->state_count; s++) {
    const state_binding *binding = &it->entry->states[s];
    int64_t param = binding->param;
    state *own = &it->session->states[param];
    if (own->rows != it->values[binding->rows] || it->values[binding->next_rows] > capacity_of(param))
      return fail(error, DOCC_ERROR_INPUT, "the state \"%s\" has %" PRId64 " rows, which does not fit "
                  "this call", docc_model.interface.params[param].name, own->rows);
    if (!own->now) TRY(start_state(it, param, error));
    it->call.buffers[binding->buffer] = own->now->data;
    if (binding->next_buffer < 0) continue;
    if (!binding->in_place && !own->next)
      TRY(new_block(place_of(it->session), room_for(param), &own->next, error));
    it->call.buffers[binding->next_buffer] = (binding->in_place ? own->now : own->next)->data;
  }
  return DOCC_OK;
}

static void settle_states(frame *it, docc_status status) {
  for (int64_t s = 0; s < it->entry->state_count; s++) {
    const state_binding *binding = &it->entry->states[s];
    state *own = &it->session->states[binding->param];
    if (binding->in_place) it->session->is_spoilt |= status == DOCC_ERROR_DEVICE;
    else if (binding->next_buffer >= 0 && !status) *own = (state){own->next, own->now};
    if (!status) own->rows = (int64_t)it->values[binding->next_rows];
  }
}

/* Only the last repeat is waited for, and none is undone. */
static int32_t repeat(void *context) {
  frame *it = context;
  int32_t code = 0;
  for (int64_t n = 0; n < it->repeats && !code; n++) code = docc_run(&it->call);
  return code;
}

static int32_t time_repeats(void *context) {
  frame *it = context;
  return finished(&it->call, docc_device_time(repeat, it, it->seconds));
}

static docc_status run(frame *it, docc_error *error) {
  launcher *kernels = &it->session->model->kernels;
  if (it->seconds) return launch(kernels, &it->call, time_repeats, it, error);
  return launch(kernels, &it->call, run_or_undo, &it->call, error);
}

/* Kernels tell only that some index was out of range. If it was a token, this says which. */
static void name_bad_token(const frame *it, docc_error *error) {
  for (int64_t t = 0; error && t < it->entry->token_input_count; t++) {
    token_input known = it->entry->token_inputs[t];
    const docc_tensor *input = &it->request->inputs[known.input];
    int64_t bytes = bytes_of(input);
    block *copy;
    if (new_copy(&HOST, place_of(it->session), input->data, bytes, &copy, NULL)) return;
    const int64_t *tokens = (const int64_t *)copy->data;
    int64_t at = 0, count = bytes / sizeof *tokens;
    while (at < count && tokens[at] >= 0 && tokens[at] < known.vocabulary) at++;
    if (at < count)
      fail(error, DOCC_ERROR_INDEX, "input \"%s\": token %" PRId64 " at position %" PRId64 " is outside "
           "the vocabulary, which is 0 to %" PRId64, it->entry->described.interface.inputs[known.input].name,
           tokens[at], at, known.vocabulary - 1);
    free_block(copy);
  }
}

static docc_status bind_and_run(frame *it, int64_t *sizes, docc_error *error) {
  double values[it->entry->value_count + 1];
  it->values = values;
  TRY(solve(it->entry, it->request->inputs, rows_of_state(it), values, sizes, it->outputs, error));
  if (!(it->held = current_weights(it->session))) return no_weights(error);
  memcpy(it->call.buffers, it->held->buffers, docc_model.buffer_count * sizeof(void *));
  TRY(bind_inputs(it, error));
  TRY(bind_outputs(it, error));
  TRY(bind_states(it, error));
  docc_status status = run(it, error);
  settle_states(it, status);
  for (int64_t m = 0; m < it->entry->measured_extent_count; m++) {
    measured_extent known = it->entry->measured_extents[m];
    it->outputs[known.output].shape[known.axis] = sizes[known.position];
  }
  if (status == DOCC_ERROR_INDEX) name_bad_token(it, error);
  return status;
}

static docc_status run_with_state(frame *it, int64_t *sizes, docc_error *error) {
  TRY(take_state(it->session, error));
  docc_status status = bind_and_run(it, sizes, error);
  end_turn(it->session);
  return status;
}

/* The first that the shapes fit. Failing that, the entry's first, which will tell what is wrong.
   No entry with growing state has several. */
static const entry_tables *choose_path(const frame *it, int64_t *sizes) {
  const entry_tables *first = first_path(it->request->entry), *path = first;
  for (; first->next_path; path = &docc_model.paths[path->next_path]) {
    double values[path->value_count + 1];
    if (!solve(path, it->request->inputs, 0, values, sizes, it->outputs, NULL)) return path;
    if (!path->next_path) break;
  }
  return first;
}

static docc_status execute(frame *it, docc_error *error) {
  const docc_request *request = it->request;
  TRY(check_request(request, error));

  size_t words = docc_model.buffer_count + docc_model.size_count;
  it->outputs = calloc(1, request->output_count * sizeof(docc_tensor) + 8 * words + 1);
  if (!it->outputs) return no_memory(8 * words, "cpu", error);
  void **buffers = (void **)(it->outputs + request->output_count);
  int64_t *sizes = (int64_t *)(buffers + docc_model.buffer_count);
  it->entry = choose_path(it, sizes);
  it->call = (docc_call){buffers, sizes, .threads = threads_of(it->session, 0),
                         .entry = it->entry - docc_model.paths};

  docc_status status = (it->entry->state_count ? run_with_state : bind_and_run)(it, sizes, error);
  for (int64_t o = 0; !it->addresses && o < request->output_count; o++) {
    if (!status && request->outputs) request->outputs[o] = it->outputs[o];
    else release_block(it->outputs[o].owner);
  }
  for (block *copy; (copy = it->copies); free_block(copy)) it->copies = copy->next;
  release_weights(it->held), free(it->outputs);
  return status;
}

static docc_status call_entry(docc_instance *self, const docc_request *request, docc_error *error) {
  return execute(&(frame){self, .request = request}, error);
}

static docc_status call_into(docc_instance *self, const docc_request *request,
                             void *const *addresses) {
  return execute(&(frame){self, .request = request, .addresses = addresses}, NULL);
}

static docc_status forward(docc_instance *self, const docc_tensor *inputs, int64_t input_count,
                           docc_tensor *outputs, int64_t output_count, docc_error *error) {
  return call_entry(self, &(docc_request){0, false, inputs, input_count, outputs, output_count}, error);
}

/* On a copy of the session, whose own state stays as it is. */
static docc_status time_calls(docc_instance *self, const docc_tensor *inputs, int64_t input_count,
                              int64_t calls, double *seconds, docc_error *error) {
  docc_request request = {0, true, inputs, input_count, NULL, docc_model.interface.output_count};
  frame it = {.request = &request, .repeats = calls, .seconds = seconds};
  TRY(open_session(self, true, &it.session, error));
  docc_status status = execute(&it, error);
  destroy(it.session);
  return status;
}

static docc_status check_input(int64_t position, const docc_tensor *input, docc_error *error) {
  if (position < 0 || position >= docc_model.interface.input_count)
    return fail(error, DOCC_ERROR_INPUT, "the model has no input %" PRId64, position);
  TRY(check_shape(&docc_model.interface.inputs[position], input, error));
  return check_address(&docc_model.interface.inputs[position], input, input->data, error);
}
