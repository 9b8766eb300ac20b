/* Calls libgomp directly. `#pragma omp` would make Clang load LLVM's own runtime, whose threads
   then fight with PyTorch's for the cores. */
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "docc_crowding.h"
#include "docc_team.h"

void GOMP_parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_thread_num(void);
int omp_get_num_threads(void);

struct docc_shared {
  const docc_call *call;
  docc_region *region;
  int32_t fault;
  int64_t threads; /* How many to ask for. */
  docc_share *shares;
  double start;
  int64_t lost; /* Nanoseconds, summed over the threads, that they were not on a core. */
  /* On cache lines of their own, so that waiting threads do not slow those that arrive. */
  _Alignas(64) int64_t arrived;
  _Alignas(64) int64_t round;
};

static double read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double now(void) { return read_clock(CLOCK_MONOTONIC); }

/* libgomp's barrier makes a system call each time. Most waits are shorter than one. After a few
   microseconds the core is offered to others, who may be the very threads being waited for. */
static void barrier(const docc_team *team) {
  struct docc_shared *shared = team->shared;
  int64_t round = __atomic_load_n(&shared->round, __ATOMIC_RELAXED);
  if (__atomic_add_fetch(&shared->arrived, 1, __ATOMIC_ACQ_REL) == team->threads) {
    __atomic_store_n(&shared->arrived, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&shared->round, round + 1, __ATOMIC_RELEASE);
  }
  for (int64_t spins = 0; __atomic_load_n(&shared->round, __ATOMIC_ACQUIRE) == round; spins++) {
    if (spins > 1000) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

bool docc_begin(docc_team *team, bool shared) {
  if (!shared) team->threads = 1;
  return shared || docc_leads(team);
}

void docc_wait(const docc_team *team) {
  if (team->threads > 1) barrier(team);
}

void docc_finish(docc_team *team, bool wait, int64_t timer) {
  double *seconds = team->shared->call->seconds;
  team->threads = team->size;
  if (wait || seconds) docc_wait(team);
  if (seconds && timer >= 0 && docc_leads(team)) {
    double started = team->clock;
    team->clock = now();
    seconds[timer] += team->clock - started;
  }
}

void docc_report(const docc_team *team, int32_t fault) {
  int32_t status = fault & 1 ? DOCC_OUT_OF_RANGE : DOCC_DIVISION_BY_ZERO, none = 0;
  /* The first fault stands: later ones may only follow from it. */
  if (fault)
    __atomic_compare_exchange_n(&team->shared->fault, &none, status, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
}

static void take_part(struct docc_shared *shared, int64_t thread, int64_t threads) {
  const docc_call *call = shared->call;
  docc_team team = {thread, threads, 0, shared, call->seconds ? now() : 0, shared->shares,
                    .size = threads};
  shared->region(call, &team);
}

#if DOCC_THREADED
/* The team may be smaller than was asked for, as it is inside another parallel region. */
static void join(void *data) {
  struct docc_shared *shared = data;
  double worked = -read_clock(CLOCK_THREAD_CPUTIME_ID);
  take_part(shared, omp_get_thread_num(), omp_get_num_threads());
  worked += read_clock(CLOCK_THREAD_CPUTIME_ID);
  int64_t lost = 1e9 * (now() - shared->start - worked);
  __atomic_add_fetch(&shared->lost, lost, __ATOMIC_RELAXED);
}

static void start_team(void *shared) {
  GOMP_parallel(join, shared, ((struct docc_shared *)shared)->threads, 0);
}

static int64_t preemptions(void) {
  struct rusage usage = {0};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nivcsw;
}

/* libgomp keeps idle threads for each thread that has run a region. A forked child inherits the
   list but not the threads, and would wait for them for ever, in PyTorch's operators as in ours.
   So they are ended before a fork, and both processes start new ones when they need them. */
static int (*end_idle_threads)(int how); /* Null before GCC 9. */
static bool missed_a_fork;

static bool may_have_lost_threads(void) { return missed_a_fork && syscall(SYS_gettid) == getpid(); }

static void before_fork(void) {
  enum { OMP_PAUSE_SOFT = 1 };
  if (end_idle_threads && !may_have_lost_threads()) end_idle_threads(OMP_PAUSE_SOFT);
}

static void in_child(void) { missed_a_fork |= !end_idle_threads; }

/* Before this library was loaded, that is. Without /proc it may have been. */
static bool was_forked(void) {
  enum { PF_FORKNOEXEC = 0x40 };
  char line[256] = "", *name_end;
  unsigned flags = PF_FORKNOEXEC;
  FILE *file = fopen("/proc/self/stat", "re");
  if (file && fread(line, 1, sizeof line - 1, file) && (name_end = strrchr(line, ')')))
    sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  if (file) fclose(file);
  return flags & PF_FORKNOEXEC;
}

__attribute__((constructor)) static void watch_forks(void) {
  end_idle_threads = dlsym(NULL, "omp_pause_resource_all"); /* Null is RTLD_DEFAULT. */
  missed_a_fork = was_forked();
  pthread_atfork(before_fork, NULL, in_child);
}
#endif

int32_t docc_parallel(const docc_call *call, docc_region *region, bool parallel) {
  struct docc_shared shared = {call, region};
#if DOCC_THREADED
  /* A call that finds another one using this record goes on without it. */
  static docc_crowding crowding;
  static bool in_use;
  shared.start = now(), shared.threads = call->threads;
  if (!__atomic_test_and_set(&in_use, __ATOMIC_ACQUIRE)) {
    shared.threads = team_size(&crowding, call->threads, shared.start);
    __atomic_clear(&in_use, __ATOMIC_RELEASE);
  }
  if (parallel && shared.threads > 1) {
    docc_share shares[shared.threads];
    shared.shares = memset(shares, 0, sizeof shares);
    /* A nested region starts threads of its own, instead of waking the idle ones. */
    if (may_have_lost_threads()) GOMP_parallel(start_team, &shared, 1, 0);
    else start_team(&shared);
    if (!__atomic_test_and_set(&in_use, __ATOMIC_ACQUIRE)) {
      note_region(&crowding, shared.start, now(), 1e-9 * shared.lost, preemptions);
      __atomic_clear(&in_use, __ATOMIC_RELEASE);
    }
    return shared.fault;
  }
#endif
  take_part(&shared, 0, 1);
  return shared.fault;
}
