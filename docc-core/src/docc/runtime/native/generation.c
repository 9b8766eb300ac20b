/* A language model's tokens, one at a time. Its first entry appends tokens to the session's state,
   and gives the logits of the one that follows. */
#include "runtime.h"

struct docc_generation {
  docc_instance *session;
  sampler sampler;
  uint64_t random;
  int64_t left;    /* How many tokens may still come. */
  int64_t pending; /* The last token if the session has yet to see it, or else -1. */
  bool keeps_up;
  block *memory; /* The sampler's. */
  int64_t stop_count, stop_tokens[];
};

static int64_t vocabulary(void) { return docc_model.interface.outputs[0].shape[1]; }

static bool is_generator(void) {
  const docc_interface *face = &docc_model.interface;
  if (face->input_count != 1 || face->output_count != 1) return false;
  const docc_spec *in = face->inputs, *out = face->outputs;
  return in->dtype == DOCC_INT64 && in->rank == 2 && out->dtype == DOCC_FLOAT32 && out->rank == 2 &&
         out->shape[0] == 1 && vocabulary() > 0;
}

static docc_status check_sampling(const docc_sampling *how, docc_error *error) {
  if (!(how->temperature >= 0 && how->temperature < INFINITY))
    return fail(error, DOCC_ERROR_INPUT, "temperature must be 0 or more, not %g", how->temperature);
  if (how->top_k < 0)
    return fail(error, DOCC_ERROR_INPUT, "top_k must be 0 or more, not %" PRId64, how->top_k);
  if (!(how->top_p >= 0 && how->top_p <= 1))
    return fail(error, DOCC_ERROR_INPUT, "top_p must be from 0 to 1, not %g", how->top_p);
  if (how->stop_count < 0 || how->stop_count > INT32_MAX || (how->stop_count && !how->stop_tokens))
    return fail(error, DOCC_ERROR_INPUT, "cannot read %" PRId64 " stop tokens at %p",
                how->stop_count, how->stop_tokens);
  return DOCC_OK;
}

static docc_status feed(docc_generation *it, const int64_t *tokens, int64_t count,
                        docc_error *error) {
  const place *where = place_of(it->session);
  docc_tensor given = {(void *)tokens, DOCC_INT64, 2, {1, count}}, input = given, logits;
  TRY(check_input(0, &given, error));
  if (!where->is_host) TRY(copy_tensor(&given, where->name, &input, error));
  docc_status status = call_entry(it->session, &(docc_request){0, true, &input, 1, &logits, 1}, error);
  release_block(input.owner);
  if (status) return status;
  status = transfer(&HOST, it->sampler.logits, where, logits.data, bytes_of(&logits), error);
  release_block(logits.owner);
  return status;
}

static void end_generation(docc_generation *it) {
  if (it) free_block(it->memory), free(it);
}

static docc_status open_sampler(docc_generation *it, const docc_sampling *how, docc_error *error) {
  int64_t count = round_up(vocabulary(), RUN);
  TRY(new_block(&HOST, 2 * count * sizeof(float), &it->memory, error));
  float *logits = (float *)it->memory->data;
  for (int64_t token = vocabulary(); token < count; token++) logits[token] = -INFINITY;
  int64_t top_k = how->temperature > 0 && how->top_k < vocabulary() ? how->top_k : 0;
  it->sampler = (sampler){how->temperature, how->top_p ? how->top_p : 1, top_k, count, logits,
                          logits + count};
  return DOCC_OK;
}

static docc_status start_generation(docc_instance *session, int32_t keeps_up, const int64_t *prompt,
                                    int64_t length, const docc_sampling *how, docc_generation **made,
                                    docc_error *error) {
  if (!is_generator())
    return fail(error, DOCC_ERROR_FILE, "the model is no generator: it does not turn int64[1, n] "
                "into float32[1, vocabulary]");
  TRY(check_sampling(how, error));
  if (length < 1) return fail(error, DOCC_ERROR_INPUT, "the prompt needs at least one token");
  size_t stop_bytes = how->stop_count * sizeof(int64_t);
  docc_generation *it = malloc(sizeof *it + stop_bytes);
  if (!it) return no_memory(sizeof *it + stop_bytes, "cpu", error);
  *it = (docc_generation){session, .random = how->seed, .pending = -1, .keeps_up = keeps_up,
                          .left = how->max_new_tokens < 0 ? INT64_MAX : how->max_new_tokens,
                          .stop_count = how->stop_count};
  if (stop_bytes) memcpy(it->stop_tokens, how->stop_tokens, stop_bytes);
  docc_status status = open_sampler(it, how, error);
  if (!status) status = feed(it, prompt, length, error);
  if (status) end_generation(it);
  else *made = it;
  return status;
}

static docc_status next_token(docc_generation *it, int64_t *token, docc_error *error) {
  *token = -1;
  if (!it->left) return DOCC_OK;
  if (it->pending >= 0) TRY(feed(it, &it->pending, 1, error));
  it->pending = -1;

  int64_t chosen;
  uint64_t random = it->random;
  TRY(sample(&it->sampler, &random, &chosen, error));
  if (it->keeps_up) TRY(feed(it, &chosen, 1, error));
  else it->pending = chosen;

  it->random = random, it->left--, *token = chosen;
  for (int64_t s = 0; s < it->stop_count; s++)
    if (it->stop_tokens[s] == chosen) it->left = 0;
  return DOCC_OK;
}
