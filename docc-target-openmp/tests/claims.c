/* Threads of unlike speeds claim items. Exits with 0 if each item was claimed exactly once. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "docc_shares.c"

enum { MOST_THREADS = 64, MOST_ITEMS = 5000, KERNELS = 200 };
static int threads, times[KERNELS][MOST_ITEMS], by_the_slow;
static docc_share shares[MOST_THREADS];
static pthread_barrier_t barrier;

static int64_t items(int kernel) { return kernel * kernel * 31 % MOST_ITEMS; }

static void *work(void *number) {
  docc_team team = {.thread = (intptr_t)number, .threads = threads, .shares = shares};
  for (int kernel = 0; kernel < KERNELS; kernel++) {
    /* In every other kernel, the first thread starts only when the others are done. */
    bool late = threads > 1 && kernel % 2;
    if (late && team.thread == 0) pthread_barrier_wait(&barrier);
    while (docc_claim(&team, items(kernel), 1 + kernel % 23, 1 + kernel % 5)) {
      if (late && team.thread == 0) by_the_slow++;
      for (int64_t item = team.first; item < team.last; item++)
        __atomic_add_fetch(&times[kernel][item], 1, __ATOMIC_RELAXED);
      if (team.thread % 2) sched_yield();
    }
    if (late && team.thread != 0) pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
  }
  return 0;
}

int main(int count, char **arguments) {
  pthread_t handles[MOST_THREADS];
  pthread_barrier_init(&barrier, 0, threads = atoi(arguments[count - 1]));
  for (intptr_t n = 0; n < threads; n++) pthread_create(&handles[n], 0, work, (void *)n);
  for (int n = 0; n < threads; n++) pthread_join(handles[n], 0);
  for (int kernel = 0; kernel < KERNELS; kernel++)
    for (int item = 0; item < MOST_ITEMS; item++)
      if (times[kernel][item] != (item < items(kernel))) return 1;
  return by_the_slow ? 2 : 0;
}
