/* Notices when others keep the cores busy, and has the team make room for them.

   A team moves at the pace of the thread that is off its core, and libgomp spins between regions
   without yielding. Two teams on the same cores so get less done than two of half the size. */
#ifndef DOCC_CROWDING_H
#define DOCC_CROWDING_H

#include <stdint.h>

/* In seconds. A team shrinks only after STRIKES crowded spells in a row, which outlasts the
   spinning of other libraries' idle threads. After each REST, a spell at full size looks again. */
static const double SPELL = 0.05, REST = 0.45;
enum { STRIKES = 8 };

typedef struct {
  double running, lost; /* In this spell: the time in regions, and the threads' time off a core. */
  int64_t preemptions;  /* Their count when this spell began. */
  int64_t strikes, spared;
  double until;
} docc_crowding;

static int64_t team_size(const docc_crowding *seen, int64_t asked, double now) {
  int64_t size = now < seen->until ? asked - seen->spared : asked;
  return size > 1 ? size : 1;
}

/* `preemptions` counts the times that the system has taken a core from this process. */
static void note_region(docc_crowding *seen, double start, double end, double lost,
                        int64_t (*preemptions)(void)) {
  if (start < seen->until) return;
  seen->running += end - start, seen->lost += lost;
  if (seen->running < SPELL) return;
  /* A thread that shares its core loses half of its time. Spare a core from a third on. */
  int64_t spared = (int64_t)(seen->lost / seen->running + 2.0 / 3), count = preemptions();
  /* Time that a hypervisor takes comes with no preemptions, and fewer threads would not save it. */
  seen->strikes = spared > 0 && count - seen->preemptions > 3 ? seen->strikes + 1 : 0;
  if (seen->strikes >= STRIKES) seen->spared = spared, seen->until = end + REST;
  seen->running = seen->lost = 0, seen->preemptions = count;
}

#endif
