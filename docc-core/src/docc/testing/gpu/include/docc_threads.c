/* Runs a grid, a block at a time. Each thread is a fibre that runs until it needs others.

   When all lanes of a warp wait at one shuffle or matrix instruction, that is done for the warp.
   When all warps wait at a barrier, the next epoch begins. Anything else is an error. */
#include <setjmp.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 64 << 10, MOST_ARGUMENTS = 256 };

/* Gets what each lane of a warp has brought, and leaves the results in the same place. */
typedef void collective(void *const lanes[DOCC_WARP]);

typedef enum { READY, AT_COLLECTIVE, AT_BARRIER, DONE } state;

typedef struct {
  jmp_buf context;
  state state;
  collective *operation;
  void *operands;
} fibre;

static fibre fibres[MOST_THREADS];
static int fibre_count;
static jmp_buf scheduler, rescue;
static const int64_t *kernel_arguments;

static _Noreturn void stop_kernel(const char *format, ...) {
  char what[200];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  refuse(KERNEL_FAILED, "thread %u of block %u of %s %s", running.thread, running.block,
         running.kernel->name, what);
  _longjmp(rescue, 1);
}

static void yield(state state) {
  fibre *self = &fibres[running.thread];
  self->state = state;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume(int thread) {
  running.thread = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread].context, 1);
}

/* Every argument is an integer or an address, and a function ignores those that it does not take. */
#define FOUR(x, n) x(n), x(n + 1), x(n + 2), x(n + 3)
#define SIXTEEN(x, n) FOUR(x, n), FOUR(x, n + 4), FOUR(x, n + 8), FOUR(x, n + 12)
#define SIXTY_FOUR(x, n) SIXTEEN(x, n), SIXTEEN(x, n + 16), SIXTEEN(x, n + 32), SIXTEEN(x, n + 48)
#define FEW(x) SIXTEEN(x, 0)
#define ALL(x) SIXTY_FOUR(x, 0), SIXTY_FOUR(x, 64), SIXTY_FOUR(x, 128), SIXTY_FOUR(x, 192)
#define TYPE(n) int64_t
#define VALUE(n) kernel_arguments[n]
#define CALL(list) ((void (*)(list(TYPE)))running.kernel->function)(list(VALUE))

static void be_a_thread(void) {
  for (;;) {
    yield(DONE);
    running.kernel->arguments <= 16 ? CALL(FEW) : CALL(ALL);
  }
}

static __attribute__((noinline)) void add_fibre(void) {
  if (!running.stacks.start)
    running.stacks = (region){malloc(MOST_THREADS * STACK_BYTES), MOST_THREADS * STACK_BYTES};
  ucontext_t context;
  getcontext(&context);
  running.thread = fibre_count++;
  /* Stacks end at different offsets, or all their tops would fall into one set of the cache. */
  context.uc_stack = (stack_t){.ss_sp = running.stacks.start + running.thread * STACK_BYTES,
                               .ss_size = STACK_BYTES - running.thread % 32 * 320};
  makecontext(&context, be_a_thread, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

/* Gives the state in which the warp's threads end: at a barrier, or done. */
static state run_warp(int first, int count) {
  for (fibre *lanes = &fibres[first];;) {
    void *operands[DOCC_WARP];
    running.stretch++;
    for (int lane = 0; lane < count; lane++) {
      resume(first + lane);
      if (lanes[lane].state != lanes->state ||
          (lanes->state == AT_COLLECTIVE && lanes[lane].operation != lanes->operation))
        stop_kernel("does not come to the same barrier or warp operation as the rest of its warp");
      operands[lane] = lanes[lane].operands;
    }
    if (lanes->state != AT_COLLECTIVE) return lanes->state;
    if (count < DOCC_WARP) stop_kernel("comes to a warp operation in an incomplete warp");
    lanes->operation(operands);
  }
}

static void run_block(int threads) {
  running.first_epoch = running.epoch + 1;
  for (state ended = READY; ended != DONE;) {
    running.epoch++;
    for (int first = 0; first < threads; first += DOCC_WARP) {
      state state = run_warp(first, threads - first < DOCC_WARP ? threads - first : DOCC_WARP);
      if (first && state != ended) stop_kernel("does not come to the same barrier as the first warp");
      ended = state;
    }
  }
}

/* Blocks run from the last to the first, since no kernel may count on their order. */
static int run_grid(const kernel *kernel, unsigned blocks, int threads, const int64_t *arguments) {
  if (_setjmp(rescue)) {
    fibre_count = 0;
    return KERNEL_FAILED;
  }
  while (fibre_count < threads) add_fibre();
  running.kernel = kernel, running.recent = (region){0}, kernel_arguments = arguments;
  for (running.block = blocks; running.block--;) run_block(threads);
  return 0;
}

static void meet_warp(collective *operation, void *operands) {
  fibres[running.thread].operation = operation, fibres[running.thread].operands = operands;
  yield(AT_COLLECTIVE);
}

unsigned docc_emulated_thread(void) { return running.thread; }
unsigned docc_emulated_block(void) { return running.block; }
void docc_emulated_barrier(void) { yield(AT_BARRIER); }
void docc_emulated_abort(void) { stop_kernel("has aborted"); }

typedef struct {
  unsigned word, lane, result;
} exchange;

static void exchange_words(void *const lanes[DOCC_WARP]) {
  for (int n = 0; n < DOCC_WARP; n++) {
    exchange *own = lanes[n];
    own->result = ((exchange *)lanes[own->lane])->word;
  }
}

unsigned docc_emulated_read_lane(unsigned word, unsigned lane) {
  if (lane >= DOCC_WARP) stop_kernel("reads lane %u, which its warp does not have", lane);
  exchange own = {word, lane};
  meet_warp(exchange_words, &own);
  return own.result;
}

/* For the vendors' matrix instructions */

typedef struct {
  docc_emulated_sums c;
  docc_emulated_words a, b;
} fragments;

static docc_emulated_sums multiply_in_warp(collective *instruction, fragments own) {
  if (running.thread % DOCC_WARP == 0) docc_panel.matrix_products++;
  meet_warp(instruction, &own);
  if (docc_panel.has_wrong_matrices) own.c = (docc_emulated_sums){own.c[0], own.c[2], own.c[1], own.c[3]};
  return own.c;
}

static float float_of(uint32_t bits) {
  float value;
  return *(float *)memcpy(&value, &bits, sizeof value);
}

/* Element `i` of registers that hold two each, the first in the low bits. */
static float half_of(docc_emulated_words registers, int i, bool is_brain) {
  uint32_t bits = registers[i / 2] >> i % 2 * 16 & 0xffff, size = bits & 0x7fff;
  if (is_brain) return float_of(bits << 16);
  float value = size >= 0x7c00 ? float_of(size << 13 | 0x7f800000) : float_of(size << 13) * 0x1p112f;
  return bits >> 15 ? -value : value;
}
