/* Notices edits to weights that leave no other trace, at the cost of a few cache misses each. */
#include "docc_kernel.h"

enum { SAMPLES = 8, SAMPLE_BYTES = 32 };

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
  return hash ^ hash >> 29;
}

static uint64_t hash_bytes(uint64_t hash, const unsigned char *bytes, int64_t length) {
  for (; length >= 8; bytes += 8, length -= 8) {
    uint64_t word;
    __builtin_memcpy(&word, bytes, 8);
    hash = mix(hash, word);
  }
  while (length--) hash = mix(hash, *bytes++);
  return hash;
}

void docc_fingerprint(const int64_t *regions, int64_t count, uint64_t *hashes) {
  for (int64_t r = 0; r < count; r++) {
    const unsigned char *bytes = (const unsigned char *)(intptr_t)regions[2 * r];
    int64_t length = regions[2 * r + 1];
    if (length <= SAMPLES * SAMPLE_BYTES) {
      hashes[r] = hash_bytes(1, bytes, length);
      continue;
    }
    /* From the first bytes to the last. A count of gaps that is prime keeps the samples from all
       falling into one column of a matrix. */
    hashes[r] = 1;
    for (int64_t s = 0; s < SAMPLES; s++) {
      int64_t start = (length - SAMPLE_BYTES) * s / (SAMPLES - 1);
      hashes[r] = hash_bytes(hashes[r], bytes + start, SAMPLE_BYTES);
    }
  }
}
