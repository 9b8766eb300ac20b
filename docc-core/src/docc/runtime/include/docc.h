/* Runs a model that docc has exported. For C99 and C++; link with -ldl.

   Loading a model runs its native code, so load only what you would also execute.

   A function that gives a status other than DOCC_OK has changed nothing, and has described the
   cause in `error`, which may be null. Any number of threads may use one module at once, except
   for `docc_move` and `docc_free`. Names that end in an underscore are private. */
#ifndef DOCC_H
#define DOCC_H

#include "docc_abi.h"
#include "docc_folder.h"

/* The state of one user of a model. It keeps the model's weights, so it may outlive the module. */
typedef struct docc_session {
  long users_;
  docc_tables_ tables_;
  docc_instance *instance_;
} docc_session;

/* A model and its weights on one device. */
typedef struct docc_module {
  docc_session *session; /* The one that `docc_forward` uses. */
  docc_folder_ *folder_;
} docc_module;

/* Modules */

/* `path` is an exported folder, or one library in it. `device` is "cpu", "cuda", "cuda:1"... */
static inline docc_status docc_load(const char *path, const char *device, docc_module **module,
                                    docc_error *error);

/* Moves the module to another device that was exported, with its current weights and its own
   session. Other sessions stay where they are. */
static inline docc_status docc_move(docc_module *module, const char *device, docc_error *error);

/* A copy of `tensor` on the host, or on any device for which `module` was exported. */
static inline docc_status docc_copy(const docc_module *module, const docc_tensor *tensor,
                                    const char *device, docc_tensor *copy, docc_error *error);

static inline void docc_session_free(docc_session *session);

static inline void docc_free(docc_module *module) {
  if (module) docc_session_free(module->session), docc_drop_folder_(module->folder_), free(module);
}

/* Of the first entry. */
static inline const docc_interface *docc_describe(const docc_module *module) {
  return module->session->tables_.api->model;
}

/* Null past the last. */
static inline const char *docc_entry_name(const docc_session *session, int64_t position) {
  if (!session->tables_.sessions) return position ? NULL : "forward";
  const docc_entry *entry = session->tables_.sessions->entry(position);
  return entry ? entry->name : NULL;
}

/* Null if the model has no such entry. */
static inline const docc_interface *docc_describe_entry(const docc_session *session,
                                                        const char *entry);

static inline const char *docc_device_of(const docc_module *module) {
  return module->session->tables_.api->device(module->session->instance_);
}

/* Sets how many threads a call may use, if `count` is positive, and gives that number. */
static inline int64_t docc_thread_count(docc_module *module, int64_t count) {
  return module->session->tables_.api->threads(module->session->instance_, count);
}

/* These three replace all weights at once: by a safetensors file, by the contents of one, or by
   tensors on the host. They keep no pointer. Calls in progress finish with the old weights. */
static inline docc_status docc_load_params(docc_module *module, const char *path,
                                           docc_error *error) {
  return module->session->tables_.api->load_file(module->session->instance_, path, error);
}

static inline docc_status docc_load_params_from_memory(docc_module *module, const void *bytes,
                                                       int64_t length, docc_error *error) {
  const docc_session *own = module->session;
  return own->tables_.api->load_memory(own->instance_, bytes, length, error);
}

static inline docc_status docc_set_params(docc_module *module, const char *const *names,
                                          const docc_tensor *values, int64_t count,
                                          docc_error *error) {
  const docc_session *own = module->session;
  return own->tables_.api->set_params(own->instance_, names, values, count, error);
}

/* Calls */

/* Fills `outputs` with new tensors on the model's device. Each is valid until you release it.
   A null `entry` is the first. `names` has one for each input, or is null for the model's order. */
static inline docc_status docc_session_call(docc_session *session, const char *entry,
                                            const char *const *names, const docc_tensor *inputs,
                                            int64_t input_count, docc_tensor *outputs,
                                            int64_t output_count, docc_error *error);

/* The first entry, in the module's own session. */
static inline docc_status docc_forward(const docc_module *module, const docc_tensor *inputs,
                                       int64_t input_count, docc_tensor *outputs,
                                       int64_t output_count, docc_error *error) {
  return docc_session_call(module->session, NULL, NULL, inputs, input_count, outputs, output_count,
                           error);
}

static inline docc_status docc_forward_by_name(const docc_module *module, const char *const *names,
                                               const docc_tensor *inputs, int64_t input_count,
                                               docc_tensor *outputs, int64_t output_count,
                                               docc_error *error) {
  return docc_session_call(module->session, NULL, names, inputs, input_count, outputs, output_count,
                           error);
}

static inline void docc_release(docc_tensor *tensor) {
  if (tensor->release) tensor->release(tensor->owner);
  memset(tensor, 0, sizeof *tensor);
}

/* Sessions */

static inline docc_status docc_session_open_(docc_session *from, int copies, docc_session **made,
                                             docc_error *error);

/* Its state starts from the values that the model's weights give it. */
static inline docc_status docc_session_new(const docc_module *module, docc_session **session,
                                           docc_error *error) {
  return docc_session_open_(module->session, 0, session, error);
}

static inline docc_status docc_session_copy(docc_session *session, docc_session **copy,
                                            docc_error *error) {
  return docc_session_open_(session, 1, copy, error);
}

static inline docc_status docc_session_reset(docc_session *session, docc_error *error) {
  const docc_session_api *api = session->tables_.sessions;
  return api ? api->reset(session->instance_, error) : DOCC_OK;
}

/* Equal seeds give equal random numbers from here on. A new session has the seed 0. */
static inline docc_status docc_session_seed(docc_session *session, uint64_t seed, docc_error *error) {
  const docc_session_api *api = session->tables_.sessions;
  return api ? api->seed(session->instance_, seed, error) : DOCC_OK;
}

/* Language models, as `export_generator` writes them */

/* The tokens that follow one prompt. It is for one thread at a time, and may outlive its module and
   its session. */
typedef struct docc_stream {
  docc_session *session_;
  docc_generation *generation_;
} docc_stream;

/* Runs the prompt. With a null `session` it starts afresh. Otherwise it goes on in that session,
   which then holds the prompt and every token that the stream has given. */
static inline docc_status docc_generate(const docc_module *module, docc_session *session,
                                        const int64_t *prompt, int64_t length,
                                        const docc_sampling *sampling, docc_stream **stream,
                                        docc_error *error);

/* `token` is -1 after a stop token or `max_new_tokens`, and on an error such as a full cache. */
static inline docc_status docc_stream_next(docc_stream *stream, int64_t *token, docc_error *error) {
  return stream->session_->tables_.sessions->next_token(stream->generation_, token, error);
}

static inline void docc_stream_free(docc_stream *stream) {
  if (!stream) return;
  if (stream->generation_) stream->session_->tables_.sessions->end_generation(stream->generation_);
  docc_session_free(stream->session_), free(stream);
}

/* How many tokens a session holds. */
static inline int64_t docc_max_length(const docc_module *module) {
  return module->folder_->max_length;
}

static inline int docc_is_stop_token(const docc_module *module, int64_t token) {
  for (int64_t s = 0; s < module->folder_->stop_count; s++)
    if (module->folder_->stop_tokens[s] == token) return 1;
  return 0;
}

/* The rest defines what was only declared above. */

static inline void docc_session_free(docc_session *session) {
  if (!session || __atomic_sub_fetch(&session->users_, 1, __ATOMIC_ACQ_REL)) return;
  if (session->instance_) session->tables_.api->destroy(session->instance_);
  free(session);
}

/* It has no instance yet. */
static inline docc_status docc_session_start_(docc_tables_ tables, docc_session **made,
                                              docc_error *error) {
  if (!(*made = (docc_session *)calloc(1, sizeof **made)))
    return docc_fail_(error, DOCC_ERROR_MEMORY, "no memory for a session");
  (*made)->users_ = 1, (*made)->tables_ = tables;
  return DOCC_OK;
}

static inline docc_status docc_session_open_(docc_session *from, int copies, docc_session **made,
                                             docc_error *error) {
  const docc_session_api *api = from->tables_.sessions;
  if (!api) return __atomic_add_fetch(&from->users_, 1, __ATOMIC_RELAXED), *made = from, DOCC_OK;
  docc_status status = docc_session_start_(from->tables_, made, error);
  if (!status) status = api->open(from->instance_, copies, &(*made)->instance_, error);
  if (status) docc_session_free(*made), *made = NULL;
  return status;
}

/* -1 if there is none of this name. */
static inline int64_t docc_entry_position_(const docc_session *session, const char *entry) {
  const char *name;
  for (int64_t n = 0; (name = docc_entry_name(session, n)); n++)
    if (!entry || !strcmp(name, entry)) return n;
  return -1;
}

static inline const docc_interface *docc_describe_entry(const docc_session *session,
                                                        const char *entry) {
  int64_t position = docc_entry_position_(session, entry);
  if (position <= 0) return position ? NULL : session->tables_.api->model;
  return &session->tables_.sessions->entry(position)->interface;
}

static inline docc_status docc_put_in_order_(const docc_interface *face, const char *const *names,
                                             const docc_tensor *inputs, docc_tensor *ordered,
                                             docc_error *error) {
  for (int64_t i = 0; i < face->input_count; i++) {
    int64_t given = 0;
    while (given < face->input_count && strcmp(names[given], face->inputs[i].name)) given++;
    if (given == face->input_count)
      return docc_fail_(error, DOCC_ERROR_INPUT, "expected the input \"%s\", but none has that name",
                        face->inputs[i].name);
    ordered[i] = inputs[given];
  }
  return DOCC_OK;
}

static inline docc_status docc_session_call(docc_session *session, const char *entry,
                                            const char *const *names, const docc_tensor *inputs,
                                            int64_t input_count, docc_tensor *outputs,
                                            int64_t output_count, docc_error *error) {
  const docc_interface *face = docc_describe_entry(session, entry);
  if (!face)
    return docc_fail_(error, DOCC_ERROR_INPUT, "the model has no entry \"%s\"; its first is \"%s\"",
                      entry, docc_entry_name(session, 0));
  docc_status status = DOCC_OK;
  docc_tensor *ordered = NULL;
  if (names && input_count == face->input_count) { /* The library names a wrong count. */
    ordered = (docc_tensor *)calloc((size_t)input_count + 1, sizeof *ordered);
    status = ordered ? docc_put_in_order_(face, names, inputs, ordered, error)
                     : docc_fail_(error, DOCC_ERROR_MEMORY, "no memory for a call");
    inputs = ordered;
  }
  docc_request request = {docc_entry_position_(session, entry), names != NULL, inputs, input_count,
                          outputs, output_count};
  const docc_tables_ *tables = &session->tables_;
  if (!status)
    status = tables->sessions ? tables->sessions->call(session->instance_, &request, error)
                              : tables->api->forward(session->instance_, inputs, input_count,
                                                     outputs, output_count, error);
  free(ordered);
  return status;
}

static inline docc_status docc_check_generator_(const docc_module *module, docc_error *error) {
  if (module->folder_->stop_tokens && module->session->tables_.sessions) return DOCC_OK;
  return docc_fail_(error, DOCC_ERROR_FILE, "%s is no generator. Export the model with "
                    "docc.pytorch.export_generator.", module->folder_->path);
}

static inline docc_status docc_generate(const docc_module *module, docc_session *session,
                                        const int64_t *prompt, int64_t length,
                                        const docc_sampling *sampling, docc_stream **stream,
                                        docc_error *error) {
  const docc_folder_ *folder = module->folder_;
  docc_status status = docc_check_generator_(module, error);
  *stream = NULL;
  if (status) return status;
  if (!sampling) return docc_fail_(error, DOCC_ERROR_INPUT, "expected a docc_sampling, but got null");
  if (session && strcmp(session->tables_.api->model->model_id, folder->model_id))
    return docc_fail_(error, DOCC_ERROR_INPUT, "the session belongs to another model");
  docc_sampling how = *sampling;
  if (!how.stop_tokens) how.stop_tokens = folder->stop_tokens, how.stop_count = folder->stop_count;

  docc_stream *made = (docc_stream *)calloc(1, sizeof *made);
  if (!made) return docc_fail_(error, DOCC_ERROR_MEMORY, "no memory for a stream");
  if (session) __atomic_add_fetch(&session->users_, 1, __ATOMIC_RELAXED), made->session_ = session;
  else status = docc_session_new(module, &made->session_, error);
  if (!status)
    status = made->session_->tables_.sessions->start_generation(
        made->session_->instance_, session != NULL, prompt, length, &how, &made->generation_, error);
  if (status) docc_stream_free(made);
  else *stream = made;
  return status;
}

/* A session on `device` that has no weights yet. */
static inline docc_status docc_create_(docc_tables_ tables, const char *device, docc_session **made,
                                       docc_error *error) {
  docc_status status = docc_session_start_(tables, made, error);
  return status ? status : tables.api->create(device, &(*made)->instance_, error);
}

static inline docc_status docc_load(const char *path, const char *device, docc_module **module,
                                    docc_error *error) {
  char weights[4352], *only = NULL;
  struct stat about;
  *module = NULL;
  device = device ? device : "cpu";
  if (stat(path, &about))
    return docc_fail_(error, DOCC_ERROR_FILE, "cannot read %s: %s", path, strerror(errno));
  docc_module *loaded = (docc_module *)calloc(1, sizeof *loaded);
  docc_folder_ *folder = loaded ? (docc_folder_ *)calloc(1, sizeof *folder) : NULL;
  if (!folder) return free(loaded), docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to load %s", path);
  loaded->folder_ = folder, folder->users = 1;
  const char *here = S_ISDIR(about.st_mode) || strchr(path, '/') ? "" : "./";
  snprintf(folder->path, sizeof folder->path, "%s%s", here, path); /* `stat` takes no longer one. */
  if (!S_ISDIR(about.st_mode) && (only = strrchr(folder->path, '/'))) *only++ = 0;
  snprintf(weights, sizeof weights, "%s/weights.safetensors", folder->path);

  docc_tables_ tables = {NULL, NULL};
  docc_status status = docc_read_folder_(folder, error);
  if (!status) status = docc_find_(folder, only, device, &tables, error);
  if (!status) status = docc_create_(tables, device, &loaded->session, error);
  if (!status) status = docc_load_params(loaded, weights, error);
  if (status) docc_free(loaded);
  else *module = loaded;
  return status;
}

static inline docc_status docc_tables_for_(const docc_module *module, const char *device,
                                           docc_tables_ *tables, docc_error *error) {
  *tables = module->session->tables_;
  if (docc_same_kind_(device, docc_device_of(module))) return DOCC_OK;
  return docc_find_(module->folder_, NULL, device, tables, error);
}

/* The weights and the state. */
static inline docc_status docc_carry_over_(const docc_session *from, docc_session *to,
                                           docc_error *error) {
  const docc_interface *model = from->tables_.api->model;
  size_t count = (size_t)model->param_count;
  docc_tensor *values = (docc_tensor *)calloc(count + 1, sizeof *values);
  const char **names = (const char **)calloc(count + 1, sizeof *names);
  for (size_t p = 0; names && p < count; p++) names[p] = model->params[p].name;
  docc_status status = values && names
      ? from->tables_.api->get_params(from->instance_, values, error)
      : docc_fail_(error, DOCC_ERROR_MEMORY, "no memory to move the model");
  if (!status)
    status = to->tables_.api->set_params(to->instance_, names, values, model->param_count, error);
  for (int64_t p = 0; values && p < model->param_count; p++) {
    docc_release(&values[p]);
    if (status || !from->tables_.sessions) continue;
    status = from->tables_.sessions->get_state(from->instance_, p, &values[p], error);
    if (values[p].data) status = to->tables_.sessions->set_state(to->instance_, p, &values[p], error);
    docc_release(&values[p]);
  }
  free(values), free(names);
  return status;
}

static inline docc_status docc_move(docc_module *module, const char *device, docc_error *error) {
  docc_tables_ tables;
  docc_session *other = NULL, *own = module->session;
  docc_status status = docc_tables_for_(module, device, &tables, error);
  if (!status) status = docc_create_(tables, device, &other, error);
  if (!status && strcmp(tables.api->device(other->instance_), docc_device_of(module)) &&
      !(status = docc_carry_over_(own, other, error)))
    module->session = other, other = own;
  docc_session_free(other);
  return status;
}

/* `from` and `to` serve the two devices. Between two kinds, the way leads through the host. */
static inline docc_status docc_copy_between_(const docc_api *from, const docc_api *to,
                                             const docc_tensor *tensor, const char *device,
                                             docc_tensor *copy, docc_error *error) {
  if (!from || !to || from == to) return (from ? from : to)->copy(tensor, device, copy, error);
  docc_tensor between;
  docc_status status = from->copy(tensor, "cpu", &between, error);
  if (status) return status;
  status = to->copy(&between, device, copy, error);
  docc_release(&between);
  return status;
}

static inline docc_status docc_copy(const docc_module *module, const docc_tensor *tensor,
                                    const char *device, docc_tensor *copy, docc_error *error) {
  docc_tables_ from = {NULL, NULL}, to = {NULL, NULL};
  docc_status status = DOCC_OK;
  if (tensor->device && !docc_same_kind_(tensor->device, "cpu"))
    status = docc_tables_for_(module, tensor->device, &from, error);
  if (!status && !docc_same_kind_(device, "cpu"))
    status = docc_tables_for_(module, device, &to, error);
  if (status) return status;
  if (!from.api && !to.api) to = module->session->tables_;
  return docc_copy_between_(from.api, to.api, tensor, device, copy, error);
}

#endif
