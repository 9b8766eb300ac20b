/* The threads that run a batch of kernels together. Each runs every kernel, on its own share. */
#ifndef DOCC_TEAM_H
#define DOCC_TEAM_H

#include "docc_kernel.h"

/* How many items of one thread's run have been claimed: from its front in the high half of a
   counter, and from its back in the low. Kernels use the two counters in turns. */
typedef struct {
  _Alignas(128) uint64_t claimed[2];
} docc_share;

/* One thread's view of the team. */
typedef struct docc_team {
  int64_t thread, threads;
  char *scratch;
  struct docc_shared *shared;
  double clock;
  docc_share *shares;
  int64_t turn, helping;
  int64_t first, last; /* The items that it claimed last. */
  char *first_scratch; /* That of the first thread. */
  int64_t size;        /* What `threads` is, except during a kernel that is not shared. */
} docc_team;

typedef void docc_region(const docc_call *call, docc_team *team);

/* Runs `region` on the team, or if not `parallel` on this thread alone, and gives its status.
   The team may have fewer threads than the call allows. */
int32_t docc_parallel(const docc_call *call, docc_region *region, bool parallel);

/* Gives each thread `bytes` of the workspace, from `start` on, as the next kernel's scratch. */
#define docc_lend(call, team, start, bytes) \
  ((team)->first_scratch = (call)->workspace + (start), \
   (team)->scratch = (team)->first_scratch + (team)->thread * (bytes))

/* Whether this thread is to run the next kernel. Unless that is `shared`, the first runs it alone. */
bool docc_begin(docc_team *team, bool shared);

/* Within a kernel, for all threads that run it. */
void docc_wait(const docc_team *team);

/* Ends a kernel: waits for the whole team if asked, and adds the time to `timer` unless negative. */
void docc_finish(docc_team *team, bool wait, int64_t timer);

/* Takes the `fault` variable of a kernel. */
void docc_report(const docc_team *team, int32_t fault);

/* Gives this thread more of `count` items, or false when the kernel has no more for it. Where it
   can, it cuts at multiples of `grain`, and into no fewer than `least`. */
bool docc_claim(docc_team *team, int64_t count, int64_t grain, int64_t least);
#define docc_first_claimed(team) ((team)->first)
#define docc_last_claimed(team) ((team)->last)

/* Without claims, this thread's part of `count` items is from its first to before its last. */
#define docc_first(team, count) ((count) * (team)->thread / (team)->threads)
#define docc_last(team, count) ((count) * ((team)->thread + 1) / (team)->threads)
#define docc_others(team) ((team)->threads - 1)
#define docc_leads(team) ((team)->thread == 0)
#define docc_scratch(team, is_common, offset) \
  (((is_common) ? (team)->first_scratch : (team)->scratch) + (offset))

#endif
