/* A quantised model holds its weights rounded. New ones may come in that form, or as the floats that
   it stands for: the originals. The library's own kernels round those, one weight at a time. */
#include "runtime.h"

static bool is_original(int64_t param) { return param >= param_count(); }

/* Floats win over a rounded form, so that a user can give the present weights with one replaced. */
static bool is_to_be_rounded(const source *from, int64_t param) {
  const param_traits *traits = &docc_model.params[param];
  for (int32_t s = 0; s < traits->source_count; s++) {
    int64_t other = traits->rounding[s].param;
    if (is_original(other) ? !!offer_of(from, other) : is_to_be_rounded(from, other)) return true;
  }
  return traits->source_count && !offer_of(from, param);
}

static docc_status check_originals(const source *from, int64_t param, docc_error *error) {
  const param_traits *traits = &docc_model.params[param];
  phrase why = {""};
  append(&why, ". It is needed to make \"%s\" anew.", docc_model.interface.params[param].name);
  for (int32_t s = 0; s < traits->source_count; s++) {
    int64_t other = traits->rounding[s].param;
    if (is_original(other) && !offer_of(from, other)) return missing(from, other, why.text, error);
  }
  return DOCC_OK;
}

/* A copy of an original, or of one of the params that are `held`. */
static docc_status fetch(const source *from, char *const *held, int64_t param, const place *where,
                         block **copy, docc_error *error) {
  int64_t bytes = param_bytes(param);
  if (!is_original(param)) return new_copy(where, &HOST, held[param], bytes, copy, error);
  TRY(new_block(&HOST, bytes, copy, error));
  block *read = *copy;
  TRY(read_offer(from, offer_of(from, param), read->data, true, error));
  if (where->is_host) return DOCC_OK;
  TRY(new_copy(where, &HOST, read->data, bytes, copy, error));
  return free_block(read), DOCC_OK;
}

static docc_status round_param(const source *from, char *const *held, int64_t param,
                               const launcher *kernels, int64_t threads, docc_error *error) {
  const param_traits *traits = &docc_model.params[param];
  const place *where = &kernels->where;
  int32_t count = traits->source_count;
  block *blocks[count + 1];
  void *buffers[docc_model.buffer_count];
  memset(blocks, 0, sizeof blocks), memset(buffers, 0, sizeof buffers);

  docc_status status = new_block(where, param_bytes(param), &blocks[count], error);
  for (int32_t s = 0; !status && s < count; s++)
    status = fetch(from, held, traits->rounding[s].param, where, &blocks[s], error);
  for (int32_t s = 0; !status && s <= count; s++) buffers[traits->rounding[s].buffer] = blocks[s]->data;
  if (!status) status = pack(kernels, &(docc_call){buffers, .threads = threads}, error);
  if (!status)
    status = transfer(&HOST, held[param], where, blocks[count]->data, param_bytes(param), error);
  for (int32_t s = 0; s <= count; s++) free_block(blocks[s]);
  return status;
}
