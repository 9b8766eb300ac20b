/* The runtime is one unit, so that its functions can be static. Each part uses only those above. */
#include "runtime.h"

#include "tensors.c"     /* Checks the shapes of a call. */
#include "memory.c"      /* Blocks on the host and on devices. */
#include "threads.c"     /* How many to use. */
#include "checksum.c"    /* A hash of bytes. */
#include "safetensors.c" /* The header of a weights file. */
#include "offers.c"      /* Where new weights come from. */
#include "store.c"       /* Memory that processes share. */
#include "launch.c"      /* Runs kernels on given addresses. */
#include "rounding.c"    /* Rounds new weights that are given as floats. */
#include "weights.c"     /* One set of weights, packed. */
#include "sessions.c"    /* A loaded model, and each user's state. */
#include "calls.c"       /* A checked call of an entry. */
#include "sampling.c"    /* From logits to a token. */
#include "generation.c"  /* From a prompt to a stream of tokens. */
#include "exports.c"     /* What programs see of all this. */
#ifdef DOCC_ON_HOST
#include "host_device.c"
#endif
