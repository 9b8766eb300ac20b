/* XXH64, as its specification defines it. Hashing weights takes no longer than reading them. */
#include "runtime.h"

static const uint64_t PRIMES[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                  0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};

static uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static uint64_t word_at(const char *bytes, size_t length) {
  uint64_t word = 0;
  return memcpy(&word, bytes, length), word;
}

static uint64_t absorb(uint64_t lane, uint64_t word) {
  return rotated(lane + word * PRIMES[1], 31) * PRIMES[0];
}

static uint64_t hash_of(const char *bytes, int64_t length, uint64_t seed) {
  const char *end = bytes + length;
  uint64_t hash = seed + PRIMES[4];
  if (length >= 32) {
    uint64_t a = seed + PRIMES[0] + PRIMES[1], b = seed + PRIMES[1], c = seed, d = seed - PRIMES[0];
    for (; end - bytes >= 32; bytes += 32) {
      a = absorb(a, word_at(bytes, 8)), b = absorb(b, word_at(bytes + 8, 8));
      c = absorb(c, word_at(bytes + 16, 8)), d = absorb(d, word_at(bytes + 24, 8));
    }
    const uint64_t lanes[] = {a, b, c, d};
    hash = rotated(a, 1) + rotated(b, 7) + rotated(c, 12) + rotated(d, 18);
    for (int n = 0; n < 4; n++) hash = (hash ^ absorb(0, lanes[n])) * PRIMES[0] + PRIMES[3];
  }
  hash += length;
  for (; end - bytes >= 8; bytes += 8)
    hash = rotated(hash ^ absorb(0, word_at(bytes, 8)), 27) * PRIMES[0] + PRIMES[3];
  for (; end - bytes >= 4; bytes += 4)
    hash = rotated(hash ^ word_at(bytes, 4) * PRIMES[0], 23) * PRIMES[1] + PRIMES[2];
  for (; bytes < end; bytes++) hash = rotated(hash ^ word_at(bytes, 1) * PRIMES[4], 11) * PRIMES[0];
  hash = (hash ^ hash >> 33) * PRIMES[1];
  hash = (hash ^ hash >> 29) * PRIMES[2];
  return hash ^ hash >> 32;
}

static uint64_t hash_of_text(const char *text, uint64_t seed) {
  return hash_of(text, strlen(text), seed);
}
