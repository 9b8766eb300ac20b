/* For test_threads.py. A scenario that goes wrong hangs, until an alarm ends it. */
#define _GNU_SOURCE
#include <sched.h>
#include <sys/wait.h>

static _Atomic int yields, members, out_of_step;
static int counted_yield(void) { return yields++, sched_yield(); }

#define sched_yield counted_yield
#define DOCC_THREADED 1
#include "docc_team.c"

static void run(docc_region *region, int threads) {
  docc_parallel(&(docc_call){.threads = threads}, region, true);
}

/* The leader reaches the barrier only after another thread has offered its core there. */
static void late(const docc_call *call, docc_team *team) {
  while (docc_leads(team) && !yields) usleep(100);
  docc_finish(team, true, -1);
}

static void crowded(const docc_call *call, docc_team *team) {
  for (int round = 1; round <= 20; round++) {
    members++;
    docc_finish(team, true, -1);
    out_of_step += members != round * team->threads;
    docc_finish(team, true, -1);
  }
}

static void count(void) { members++; }

/* A region of docc's, and one such as PyTorch's operators open. */
static void count_teams(void) {
  members = 0, run((docc_region *)count, 3), printf("%d\n", members);
  members = 0, GOMP_parallel((void (*)(void *))count, NULL, 3, 0), printf("%d\n", members);
  fflush(stdout);
}

int main(int argc, char **argv) {
  alarm(900);
  if (!strcmp(argv[1], "late")) run(late, 2), printf("%d\n", yields > 0);
  if (!strcmp(argv[1], "crowded")) {
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    run(crowded, 8), printf("%d\n", out_of_step);
  }
  if (!strcmp(argv[1], "fork")) {
    count_teams();
    if (!fork()) {
      alarm(900), count_teams();
      if (!fork()) return alarm(900), count_teams(), 0;
      return wait(NULL), 0;
    }
    wait(NULL), count_teams();
  }
}
