/* One set of weights, checked, placed on a device and packed. It never changes afterwards: new
   weights are a new set, and each call holds the set with which it started.

   Its store begins with what calls read on the host. The other originals follow, which are needed
   only to give the weights back, to move the model and to start a session's state. */
#include "runtime.h"

typedef struct {
  int64_t users;
  uint64_t identity; /* A hash of its values. */
  store host;
  int64_t cold;     /* Where in the store the second part starts. */
  block *resident;  /* What calls read on a device. */
  char **originals; /* By param, in the store. */
  char *zeros;      /* The original of state that starts as zeros. It is not in the store. */
  int64_t zero_bytes;
  void *buffers[];  /* Those of a call, less its inputs, outputs and state. */
} weights;

static void release_weights(void *owner) {
  weights *old = owner;
  if (!old || __atomic_sub_fetch(&old->users, 1, __ATOMIC_ACQ_REL)) return;
  if (old->zeros) munmap(old->zeros, old->zero_bytes);
  close_store(&old->host), free_block(old->resident), free(old);
}

static weights *retain(weights *held) {
  if (held) __atomic_add_fetch(&held->users, 1, __ATOMIC_RELAXED);
  return held;
}

static void put_originals_aside(const weights *it) { put_aside(&it->host, it->cold); }

static bool is_zero(const weights *it, int64_t param) {
  return it->zeros && it->originals[param] == it->zeros;
}

/* Layout. Each function gives where its buffers end. With a null `base` it only measures. */

enum { LARGEST_SMALL_PARAM = 64 << 10 };

static void **packed_buffers(weights *it) {
  return it->buffers + docc_model.buffer_count - docc_model.packed_count;
}

static int64_t lay_out_packed(weights *it, char *base) {
  int64_t end = 0;
  for (int64_t k = 0; k < docc_model.packed_count; k++) {
    if (base) packed_buffers(it)[k] = base + end;
    end += round_up(docc_model.packed_bytes[k], ALIGNMENT);
  }
  return end;
}

static int64_t lay_out_params(const weights *it, char **places, bool read_by_run, char *base,
                              int64_t end) {
  /* Small ones lie together. A large one may be read seldom, and its pages then stay unmapped. */
  for (int is_large = 0; is_large < 2; is_large++)
    for (int64_t p = 0; p < param_count(); p++) {
      if (docc_model.params[p].read_by_run != read_by_run || is_zero(it, p)) continue;
      if ((param_bytes(p) > LARGEST_SMALL_PARAM) != is_large) continue;
      if (base) places[p] = base + end;
      end += round_up(param_bytes(p), ALIGNMENT);
    }
  return end;
}

static int64_t lay_out_store(weights *it, bool on_host, char *base) {
  int64_t hot = lay_out_params(it, it->originals, true, base, on_host ? lay_out_packed(it, base) : 0);
  /* The system maps and drops whole huge pages. */
  int64_t rest = lay_out_params(it, NULL, false, NULL, 0);
  int64_t unit = rest < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE;
  it->cold = on_host ? round_up(hot, HUGE_PAGE) : 0;
  return lay_out_params(it, it->originals, false, base, round_up(hot, unit));
}

static void bind_params(weights *it, char *const *places) {
  for (int64_t b = 0; b < docc_model.binding_count; b++)
    it->buffers[docc_model.bindings[b].buffer] = places[docc_model.bindings[b].param];
}

/* Reading */

/* One mapping stands for all the state that starts as zeros. Reading it takes no memory. */
static docc_status find_zeros(weights *it, const source *from, const weights *old, docc_error *error) {
  for (int64_t p = 0; p < param_count(); p++)
    if (is_state(p) && param_bytes(p) > it->zero_bytes) it->zero_bytes = param_bytes(p);
  if (!it->zero_bytes) return DOCC_OK;
  char *zeros = mmap(NULL, it->zero_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) return no_memory(it->zero_bytes, "cpu", error);
  it->zeros = zeros;
  for (int64_t p = 0; p < param_count(); p++) {
    const struct offer *given = is_state(p) ? offer_of(from, p) : NULL;
    if (given ? !given->bytes : old && is_zero(old, p)) it->originals[p] = zeros;
  }
  return DOCC_OK;
}

/* Into the store if `fresh` is not null. What is to be rounded is only checked. */
static docc_status read_params(const source *from, const weights *old, weights *fresh,
                               uint64_t *identity, docc_error *error) {
  uint64_t checksum = 0, kept = 0;
  char *piece = malloc(PIECE);
  docc_status status = piece ? DOCC_OK : no_memory(PIECE, "cpu", error);
  for (int64_t p = 0; !status && p < param_count() + docc_model.original_count; p++) {
    char *to = fresh && !is_original(p) && !is_zero(fresh, p) ? fresh->originals[p] : NULL;
    if ((status = read_param(from, p, to, piece, &checksum, error)) || is_original(p)) continue;
    if (is_to_be_rounded(from, p)) {
      status = check_originals(from, p, error);
    } else if (!offer_of(from, p) && old && docc_model.params[p].optional) {
      if (to) memcpy(to, old->originals[p], param_bytes(p));
      kept = hash_of((char *)&old->identity, 8, 0);
    } else if (!offer_of(from, p)) {
      status = missing(from, p, "", error);
    }
    if (fresh) put_aside(&fresh->host, 0);
  }
  free(piece);
  *identity = checksum + kept;
  return status ? status : check_notes(from, checksum, !old, error);
}

/* Packing */

/* One buffer at a time, so that the process never holds all the originals beside them. */
static docc_status pack_on_host(weights *it, const launcher *kernels, int64_t threads,
                                docc_error *error) {
  void **packed = packed_buffers(it), *wanted[docc_model.packed_count + 1];
  docc_status status = DOCC_OK;
  for (int64_t k = 0; k < docc_model.packed_count; k++) wanted[k] = packed[k], packed[k] = NULL;
  for (int64_t k = 0; !status && k < docc_model.packed_count; k++) {
    packed[k] = wanted[k];
    status = pack(kernels, &(docc_call){it->buffers, .threads = threads}, error);
    packed[k] = NULL;
    put_aside(&it->host, 0);
  }
  memcpy(packed, wanted, docc_model.packed_count * sizeof(void *));
  return status;
}

/* The params that only `prepare` reads are on the device for that time alone. */
static docc_status pack_on_device(weights *it, const launcher *kernels, docc_error *error) {
  const place *where = &kernels->where;
  char *places[param_count() + 1];
  block *passing = NULL;
  int64_t resident = lay_out_params(it, NULL, true, NULL, lay_out_packed(it, NULL));
  TRY(new_block(where, resident, &it->resident, error));
  TRY(new_block(where, lay_out_params(it, NULL, false, NULL, 0), &passing, error));
  lay_out_params(it, places, true, it->resident->data, lay_out_packed(it, it->resident->data));
  lay_out_params(it, places, false, passing->data, 0);
  docc_status status = DOCC_OK;
  for (int64_t p = 0; !status && p < param_count(); p++) {
    if (is_state(p)) continue;
    status = transfer(where, places[p], &HOST, it->originals[p], param_bytes(p), error);
    put_originals_aside(it);
  }
  bind_params(it, places);
  if (!status) status = pack(kernels, &(docc_call){it->buffers, .threads = 1}, error);
  free_block(passing);
  for (int64_t p = 0; p < param_count(); p++)
    if (!docc_model.params[p].read_by_run) places[p] = NULL;
  bind_params(it, places);
  return status;
}

static docc_status fill(weights *it, const source *from, const weights *old, const launcher *kernels,
                        int64_t threads, docc_error *error) {
  bool on_host = kernels->where.is_host;
  TRY(find_zeros(it, from, old, error));
  int64_t bytes = lay_out_store(it, on_host, NULL);
  uint64_t expected = 0;
  if (is_worth_sharing(bytes)) TRY(read_params(from, old, NULL, &expected, error));
  uint64_t key = hash_of_text(docc_model.packing, it->identity = expected);
  TRY(open_store(&it->host, bytes, key, error));
  lay_out_store(it, on_host, it->host.data);
  bind_params(it, it->originals);
  if (!it->host.is_filled) {
    TRY(read_params(from, old, it, &it->identity, error));
    for (int64_t p = 0; p < param_count(); p++)
      if (is_to_be_rounded(from, p)) TRY(round_param(from, it->originals, p, kernels, threads, error));
    if (on_host) TRY(pack_on_host(it, kernels, threads, error));
    seal_store(&it->host, key);
  }
  if (old) put_originals_aside(old);
  return on_host ? DOCC_OK : pack_on_device(it, kernels, error);
}

static docc_status new_weights(const source *from, const weights *old, const launcher *kernels,
                               int64_t threads, weights **made, docc_error *error) {
  weights *fresh = calloc(1, sizeof *fresh + (docc_model.buffer_count + param_count()) * sizeof(void *));
  if (!fresh) return no_memory(sizeof *fresh, "cpu", error);
  fresh->users = 1, fresh->originals = (char **)(fresh->buffers + docc_model.buffer_count);
  docc_status status = fill(fresh, from, old, kernels, threads, error);
  if (status) release_weights(fresh);
  else *made = fresh;
  return status;
}
