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

static int64_t switches;
static int64_t switches_so_far(void) { return switches; }

/* On a made-up clock, regions of 1 ms in which `off` of 16 threads are off their cores. Prints the
   team size that most of them got. */
static void simulate(int regions, double off, bool is_preempted) {
  static docc_crowding seen;
  static double clock;
  int sizes[17] = {0}, usual = 0;
  for (; regions--; clock += 1e-3) {
    int size = team_size(&seen, 16, clock);
    if (++sizes[size] > sizes[usual]) usual = size;
    switches += is_preempted;
    note_region(&seen, clock, clock + 1e-3, 1e-3 * off, switches_so_far);
  }
  printf("%d\n", usual);
}

static int64_t smallest = 8;
static void busy(const docc_call *call, docc_team *team) {
  if (docc_leads(team)) smallest = team->threads;
  for (volatile int step = 0; step < 100000; step++) {}
  docc_finish(team, true, -1);
}

int main(int argc, char **argv) {
  alarm(900);
  if (!strcmp(argv[1], "late")) run(late, 2), printf("%d\n", yields > 0);
  if (!strcmp(argv[1], "crowded")) {
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    run(crowded, 8), printf("%d\n", out_of_step);
    while (smallest == 8) run(busy, 8);
    printf("%d\n", smallest < 8);
  }
  if (!strcmp(argv[1], "simulated")) {
    simulate(3000, 0.2, true), simulate(3000, 8, false);
    for (int turn = 0; turn < 2; turn++) simulate(300, 0, true), simulate(250, 8, true);
    simulate(3000, 0.5, true), simulate(3000, 8, true), simulate(3000, 16, true);
    simulate(1100, 0, true);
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
