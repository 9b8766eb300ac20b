/* How many threads a call uses unless it is told. */
#include <sched.h>

#include "runtime.h"

#ifndef DOCC_CGROUP
#define DOCC_CGROUP "/sys/fs/cgroup"
#endif

enum { MAX_THREADS = 1024 };

/* The first two numbers of a file. Those that it lacks are left as they are. */
static void read_numbers(const char *path, long *first, long *second) {
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%ld", first) == 1 && second) fscanf(file, "%ld", second);
  fclose(file);
}

/* A container sees all of the machine's cores, but is stopped once it has used up its quota. */
static int64_t container_cpus(void) {
  long quota = 0, period = 0;
  read_numbers(DOCC_CGROUP "/cpu/cpu.cfs_quota_us", &quota, NULL);
  read_numbers(DOCC_CGROUP "/cpu/cpu.cfs_period_us", &period, NULL);
  read_numbers(DOCC_CGROUP "/cpu.max", &quota, &period);
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : MAX_THREADS;
}

static int64_t at_most(int64_t count, int64_t limit) { return count < limit ? count : limit; }

/* OpenMP narrows the main thread's affinity to one core when it is told to bind its threads, but
   remembers how many there were. Null in a process without it. */
int omp_get_num_procs(void) __attribute__((weak));

static int64_t allowed_cpus(void) {
  if (omp_get_num_procs) return omp_get_num_procs();
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_THREADS : CPU_COUNT(&allowed);
}

static int64_t default_threads(void) {
  const char *setting = getenv("OMP_NUM_THREADS");
  long asked = setting ? strtol(setting, NULL, 10) : 0;
  if (asked > 0) return at_most(asked, MAX_THREADS);
  return at_most(at_most(allowed_cpus(), container_cpus()), MAX_THREADS);
}
