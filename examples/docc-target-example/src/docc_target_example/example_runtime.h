/* What the generated code calls, and what every library must define beside its entry points. */
#include <time.h>

#include "docc_kernel.h"
#include "docc_math.h"

/* Plain C runs on any machine that can load it. */
const char *docc_unsupported(void) { return 0; }

/* Takes the `fault` variable of a kernel. The first fault stands: later ones may follow from it. */
static inline int32_t example_status(int32_t status, int32_t fault) {
  if (status || !fault) return status;
  return fault & 1 ? DOCC_OUT_OF_RANGE : DOCC_DIVISION_BY_ZERO;
}

/* The process's time on the CPU, since C99 has no finer clock on the wall. */
static inline double example_now(const docc_call *call) {
  return call->seconds ? (double)clock() / CLOCKS_PER_SEC : 0;
}

static inline void example_record(const docc_call *call, int64_t timer, double started) {
  if (call->seconds) call->seconds[timer] += example_now(call) - started;
}
