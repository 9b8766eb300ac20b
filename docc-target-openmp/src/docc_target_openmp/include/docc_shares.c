/* Shares a kernel's items among a team whose cores need not be equally fast.

   Each thread owns an equal run of the items, and so finds its data where its last kernel left it.
   It claims half of what is left of that run at a time, from the front. Once the run is used up, it
   helps the next few threads, from the backs of theirs. */
#include "docc_team.h"

enum { NEIGHBOURS = 3, FINEST_PART = 16 };

/* How many of these items to take: from the front of one's own, else from the back. */
static int64_t portion(int64_t front, int64_t back, int64_t grain, int64_t least, bool own) {
  int64_t half = (back - front) / 2;
  if (half < least) return back - front;
  int64_t excess = own ? (front + half) % grain : (grain - (back - half) % grain) % grain;
  return excess < half ? half - excess : half;
}

bool docc_claim(docc_team *team, int64_t count, int64_t grain, int64_t least) {
  int64_t threads = team->threads, finest = count / threads / FINEST_PART;
  if (threads == 1 || count > INT32_MAX) {
    team->first = docc_first(team, count), team->last = docc_last(team, count);
    return team->helping = !team->helping;
  }
  for (; team->helping < threads && team->helping <= NEIGHBOURS; team->helping++) {
    int64_t owner = (team->thread + team->helping) % threads;
    uint64_t *claimed = &team->shares[owner].claimed[team->turn];
    uint64_t seen = __atomic_load_n(claimed, __ATOMIC_RELAXED);
    for (bool own = team->helping == 0;;) {
      int64_t front = count * owner / threads + (seen >> 32);
      int64_t back = count * (owner + 1) / threads - (uint32_t)seen;
      if (front >= back) break;
      int64_t size = portion(front, back, grain, least > finest ? least : finest, own);
      uint64_t more = seen + ((uint64_t)size << (own ? 32 : 0));
      if (__atomic_compare_exchange_n(claimed, &seen, more, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
        team->first = own ? front : back - size, team->last = team->first + size;
        return true;
      }
    }
  }
  /* A barrier lies between this and the other counter's last use, and another before its next. */
  team->helping = 0, team->turn ^= 1;
  __atomic_store_n(&team->shares[team->thread].claimed[team->turn], 0, __ATOMIC_RELAXED);
  return false;
}
