/* Chooses a token from its logits. A few passes over vectors do, and nothing is sorted.

   All arithmetic is this file's own, so equal logits and seeds give equal tokens on any machine. */
#include <float.h>

#include "runtime.h"

typedef float floats __attribute__((vector_size(16)));
typedef uint32_t masks __attribute__((vector_size(16)));

enum { LANES = 4, RUN = 32 }; /* A run of logits is skipped or summed as one. */

typedef struct {
  double temperature, top_p;
  int64_t top_k;  /* At least 1 and below the vocabulary, or else 0. */
  int64_t count;  /* The vocabulary in whole runs. The logits beyond it are minus infinity. */
  float *logits;  /* Aligned as vectors, as are the weights. */
  float *weights; /* Room for `count`. */
} sampler;

/* SplitMix64, as a number in [0, 1). Neighbouring seeds give unrelated numbers. */
static double next_random(uint64_t *state) {
  uint64_t z = *state += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

/* False if one of them is NaN. */
static bool all_at_most(const float *run, float bar) {
  masks all = ~(masks){0};
#pragma GCC unroll 8
  for (int i = 0; i < RUN; i += LANES) all &= (masks)(*(const floats *)(run + i) <= bar);
  return all[0] & all[1] & all[2] & all[3];
}

static void replace_least(float *heap, int64_t size, float value) {
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (value <= heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = value;
}

/* Finds the first of the best tokens, and the k-th largest logit. Few runs enter the heap. */
static docc_status rank(const sampler *it, int64_t k, int64_t *best, float *kth, docc_error *error) {
  const float *logits = it->logits;
  float *heap = it->weights;
  for (int64_t i = 0; i < k; i++) heap[i] = -INFINITY;
  *best = 0;
  for (int64_t run = 0; run < it->count; run += RUN) {
    if (all_at_most(logits + run, heap[0])) continue;
    for (int64_t token = run; token < run + RUN; token++) {
      if (isnan(logits[token]))
        return fail(error, DOCC_ERROR_INPUT, "the model gave NaN as the logit of token %" PRId64
                    ". Check its weights and its precision.", token);
      if (logits[token] > heap[0]) replace_least(heap, k, logits[token]);
      if (logits[token] > logits[*best]) *best = token;
    }
  }
  *kth = heap[0];
  if (logits[*best] > -INFINITY) return DOCC_OK;
  return fail(error, DOCC_ERROR_INPUT, "the model allows no token: all logits are minus infinity");
}

/* For x from -126 to 0, within 4 parts in a million. */
static inline __attribute__((always_inline)) floats power_of_two(floats x) {
  const float shift = 0x1.8p23f; /* Adding it leaves the nearest integer in the lowest bits. */
  floats whole = x + shift, f = x - (whole - shift);
  floats power = 0.0555041087f + f * (0.00961812911f + f * 0.00133335581f);
  power = 1 + f * (0.693147181f + f * (0.240226507f + f * power));
  return (floats)((masks)power + ((masks)whole << 23));
}

/* Probabilities, but for a common factor. Logits below `least` get none. */
static void weigh(const sampler *it, float most, float least) {
  float scale = fmin(M_LOG2E / it->temperature, FLT_MAX);
  float below = nextafterf(least - FLT_MIN, -INFINITY); /* A process may read subnormals as 0. */
  for (int64_t run = 0; run < it->count; run += RUN) {
    const floats *logits = (const floats *)(it->logits + run);
    floats *weights = (floats *)(it->weights + run);
    if (it->top_k && all_at_most(it->logits + run, below)) {
      memset(weights, 0, RUN * sizeof(float));
      continue;
    }
    for (int i = 0; i < RUN / LANES; i++) {
      floats x = (logits[i] - most) * scale;
      weights[i] = (floats)((masks)power_of_two(x) & (masks)((logits[i] >= least) & (x > -100)));
    }
  }
}

/* Of the weights above `floor`. */
static inline __attribute__((always_inline)) float sum_of_run(const float *run, float floor) {
  floats sum = {0};
#pragma GCC unroll 8
  for (int i = 0; i < RUN; i += LANES) {
    floats weights = *(const floats *)(run + i);
    sum += (floats)((masks)weights & (masks)(weights > floor));
  }
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

static double sum_above(const sampler *it, float floor) {
  double sum = 0;
  for (int64_t run = 0; run < it->count; run += RUN) sum += sum_of_run(it->weights + run, floor);
  return sum;
}

/* The token at which the weights above `floor` add up to more than `target`. They do, since the
   runs are added as in `sum_above`, and `target` is below that sum. */
static int64_t token_at(const sampler *it, float floor, double target) {
  double sum = 0;
  int64_t run = 0, found = 0;
  for (float more; sum + (more = sum_of_run(it->weights + run, floor)) <= target; run += RUN)
    sum += more;
  for (int64_t token = run; token < run + RUN && sum <= target; token++)
    if (it->weights[token] > floor) sum += it->weights[found = token];
  return found;
}

/* A token is among the top p if those that are likelier hold less than p. One that is drawn and is
   not rules out all that are no likelier, so few draws are needed. */
static int64_t draw(const sampler *it, uint64_t *random) {
  double left = sum_above(it, 0), limit = it->top_p * left;
  for (float floor = 0;;) {
    int64_t token = token_at(it, floor, next_random(random) * left);
    floor = it->weights[token];
    if (it->top_p == 1 || (left = sum_above(it, floor)) < limit) return token;
  }
}

static docc_status sample(const sampler *it, uint64_t *random, int64_t *token, docc_error *error) {
  float kth;
  TRY(rank(it, it->top_k ? it->top_k : 1, token, &kth, error));
  float most = it->logits[*token];
  if (it->temperature == 0 || it->top_k == 1 || most == INFINITY) return DOCC_OK;
  weigh(it, most, it->top_k ? kth : -INFINITY);
  *token = draw(it, random);
  return DOCC_OK;
}
