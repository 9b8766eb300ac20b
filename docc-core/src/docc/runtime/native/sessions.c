/* A model that is loaded on one device, and the state that each of its sessions owns. */
#include "runtime.h"

/* A loop holds its last output while it makes the next, and a few threads may do so. */
enum { IDLE_OUTPUTS = 4 };

typedef struct {
  int64_t users, threads;
  launcher kernels;
  weights *current;
  pool *outputs[];
} loaded;

typedef struct {
  block *now;  /* Null until a call needs it. Then it starts as a copy of its param. */
  block *next; /* For an entry that writes all of it anew. The two swap if the call succeeds. */
  int64_t rows; /* If it grows. Its blocks have room for all, and the pages past these stay unused. */
} state;

static int64_t capacity_of(int64_t param) { return docc_model.params[param].capacity; }

static docc_tensor state_like(int64_t param, int64_t rows) {
  docc_tensor tensor = tensor_like(&docc_model.interface.params[param]);
  if (capacity_of(param)) tensor.shape[0] = rows;
  return tensor;
}

static int64_t state_bytes(int64_t param, int64_t rows) {
  docc_tensor tensor = state_like(param, rows);
  return bytes_of(&tensor);
}

static int64_t room_for(int64_t param) { return state_bytes(param, capacity_of(param)); }

struct docc_instance {
  loaded *model;
  pthread_mutex_t turn; /* Held by whoever uses the state. */
  pid_t user;
  bool is_spoilt; /* The device failed in the middle of an update. */
  state states[]; /* By param. */
};

static void release_loaded(loaded *old) {
  if (__atomic_sub_fetch(&old->users, 1, __ATOMIC_ACQ_REL)) return;
  for (int64_t o = 0; o < docc_model.output_count; o++) close_pool(old->outputs[o]);
  if (old->kernels.where.index < POOLED_DEVICES) drain_pool(&small_copies[old->kernels.where.index]);
  close_pool(old->kernels.workspaces), release_weights(old->current), free(old);
}

static docc_status new_session(loaded *model, docc_instance **made, docc_error *error) {
  docc_instance *self = calloc(1, sizeof *self + param_count() * sizeof(state));
  if (!self) return no_memory(sizeof *self, "cpu", error);
  __atomic_add_fetch(&model->users, 1, __ATOMIC_RELAXED);
  self->model = model;
  pthread_mutex_init(&self->turn, NULL);
  *made = self;
  return DOCC_OK;
}

static docc_status create(const char *device, docc_instance **made, docc_error *error) {
  loaded *model = calloc(1, sizeof *model + docc_model.output_count * sizeof(pool *));
  if (!model) return no_memory(sizeof *model, "cpu", error);
  model->users = 1;
  docc_status status = open_launcher(device, &model->kernels, error);
  model->threads = model->kernels.where.is_host ? default_threads() : 1;
  for (int64_t o = 0; !status && o < docc_model.output_count; o++)
    if (!(model->outputs[o] = new_pool(IDLE_OUTPUTS))) status = no_memory(sizeof(pool), "cpu", error);
  if (!status) status = new_session(model, made, error);
  release_loaded(model);
  return status;
}

static void drop_state(state *old) {
  free_block(old->now), free_block(old->next);
  *old = (state){NULL};
}

static void destroy(docc_instance *self) {
  for (int64_t p = 0; p < param_count(); p++) drop_state(&self->states[p]);
  release_loaded(self->model), free(self);
}

static const place *place_of(const docc_instance *self) { return &self->model->kernels.where; }

static const char *device_of(const docc_instance *self) { return place_of(self)->name; }

static int64_t threads_of(docc_instance *self, int64_t count) {
  if (count > 0 && place_of(self)->is_host)
    __atomic_store_n(&self->model->threads, at_most(count, MAX_THREADS), __ATOMIC_RELAXED);
  return __atomic_load_n(&self->model->threads, __ATOMIC_RELAXED);
}

/* Weights */

static weights *current_weights(docc_instance *self) {
  lock();
  weights *held = retain(self->model->current);
  unlock();
  return held;
}

static docc_status no_weights(docc_error *error) {
  return fail(error, DOCC_ERROR_INPUT, "the model has no weights yet");
}

/* Ends what `start_offers` began. `status` tells how the offers went. */
static docc_status adopt(docc_instance *self, source *from, docc_status status, docc_error *error) {
  weights *old = current_weights(self), *fresh = NULL;
  if (!status) status = new_weights(from, old, &self->model->kernels, threads_of(self, 0), &fresh, error);
  release_weights(old), free(from->offers);
  if (status) return status;
  lock();
  old = self->model->current, self->model->current = fresh;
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
  for (int64_t p = 0; p < param_count(); p++) {
    values[p] = tensor_like(&docc_model.interface.params[p]);
    values[p].data = held->originals[p];
    values[p].release = release_weights, values[p].owner = retain(held);
  }
  release_weights(held);
  return DOCC_OK;
}

/* State */

/* Threads that share a session take turns. A child that was forked during a call would wait for a
   thread that it lacks. */
static docc_status take_turn(docc_instance *self, docc_error *error) {
  if (pthread_mutex_trylock(&self->turn)) {
    pid_t user = __atomic_load_n(&self->user, __ATOMIC_RELAXED);
    if (user && user != own_process())
      return fail(error, DOCC_ERROR_INPUT, "this session was in a call when the process forked. "
                  "Use a new one.");
    pthread_mutex_lock(&self->turn);
  }
  __atomic_store_n(&self->user, own_process(), __ATOMIC_RELAXED);
  return DOCC_OK;
}

static void end_turn(docc_instance *self) {
  __atomic_store_n(&self->user, 0, __ATOMIC_RELAXED);
  pthread_mutex_unlock(&self->turn);
}

/* A turn in which the state is read. */
static docc_status take_state(docc_instance *self, docc_error *error) {
  TRY(take_turn(self, error));
  if (!self->is_spoilt) return DOCC_OK;
  end_turn(self);
  return fail(error, DOCC_ERROR_DEVICE, "the device failed while this session's state was being "
              "changed. Reset the session.");
}

static docc_status reset(docc_instance *self, docc_error *error) {
  TRY(take_turn(self, error));
  for (int64_t p = 0; p < param_count(); p++)
    if (capacity_of(p)) self->states[p].rows = 0;
    else drop_state(&self->states[p]);
  self->is_spoilt = false;
  end_turn(self);
  return DOCC_OK;
}

/* Replaces the state with a copy of `values`. */
static docc_status fill_state(docc_instance *self, int64_t param, const place *from,
                              const void *values, int64_t rows, docc_error *error) {
  block *copy = NULL;
  TRY(new_copy_with_room(place_of(self), from, values, state_bytes(param, rows), room_for(param),
                         &copy, error));
  drop_state(&self->states[param]);
  self->states[param] = (state){copy, NULL, rows};
  return DOCC_OK;
}

static docc_status copy_state(docc_instance *from, docc_instance *to, docc_error *error) {
  TRY(take_state(from, error));
  docc_status status = DOCC_OK;
  for (int64_t p = 0; !status && p < param_count(); p++)
    if (from->states[p].now)
      status = fill_state(to, p, place_of(from), from->states[p].now->data, from->states[p].rows, error);
  end_turn(from);
  return status;
}

static docc_status open_session(docc_instance *from, int32_t copies, docc_instance **made,
                                docc_error *error) {
  docc_instance *fresh = NULL;
  TRY(new_session(from->model, &fresh, error));
  docc_status status = copies ? copy_state(from, fresh, error) : DOCC_OK;
  if (status) destroy(fresh);
  else *made = fresh;
  return status;
}

static docc_status get_state(docc_instance *self, int64_t param, docc_tensor *value,
                             docc_error *error) {
  *value = (docc_tensor){NULL};
  if (!is_state(param)) return DOCC_OK;
  TRY(take_state(self, error));
  block *now = self->states[param].now, *copy = NULL;
  int64_t rows = self->states[param].rows, bytes = state_bytes(param, rows);
  docc_status status = DOCC_OK;
  if (now && !(status = new_copy(&HOST, place_of(self), now->data, bytes, &copy, error)))
    *value = state_like(param, rows), hand_over(copy, value);
  end_turn(self);
  return status;
}

static bool fits_state(int64_t param, docc_tensor value) {
  if (capacity_of(param)) {
    if (value.shape[0] < 0 || value.shape[0] > capacity_of(param)) return false;
    value.shape[0] = 0;
  }
  return fits(&docc_model.interface.params[param], &value);
}

static docc_status set_state(docc_instance *self, int64_t param, const docc_tensor *value,
                             docc_error *error) {
  place from;
  if (!is_state(param) || !fits_state(param, *value))
    return fail(error, DOCC_ERROR_INPUT, "the model has no state %s at position %" PRId64,
                describe(value).text, param);
  TRY(find_place(value->device, &from, error));
  TRY(take_turn(self, error));
  int64_t rows = capacity_of(param) ? value->shape[0] : 0;
  docc_status status = fill_state(self, param, &from, value->data, rows, error);
  end_turn(self);
  return status;
}

/* The generator's state is its seed, and the number of calls since. Most models have none. */
static docc_status seed_session(docc_instance *self, uint64_t seed, docc_error *error) {
  int64_t n = find_name("docc.random");
  if (n == docc_model.name_count) return DOCC_OK;
  docc_tensor state = {(uint64_t[]){seed, 0}, DOCC_INT64, 1, {2}};
  return set_state(self, docc_model.names[n].param, &state, error);
}
