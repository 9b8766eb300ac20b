/* Checks the CPU for the extensions in DOCC_FEATURES, which cpu.py lists. */
#include <sys/syscall.h>
#include <unistd.h>

#include "docc_kernel.h"

typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit;
} feature;

#ifdef __x86_64__
#include <cpuid.h>

static bool is_named(const feature *wanted, const char *name) { return !__builtin_strcmp(wanted->name, name); }

#ifndef docc_saved_state /* XCR0: the registers that the operating system saves. */
#define docc_saved_state() ({ unsigned low, high; __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0)); low; })
#endif

static bool is_present(const feature *wanted) {
  unsigned words[4];
  if (!__get_cpuid_count(wanted->leaf, wanted->subleaf, words, words + 1, words + 2, words + 3) ||
      !(words[wanted->word] >> wanted->bit & 1))
    return false;
  /* AVX10 has one bit, and its version in a leaf of its own. */
  if (is_named(wanted, "AVX10_2"))
    return __get_cpuid_count(0x24, 0, words, words + 1, words + 2, words + 3) && (words[1] & 0xff) >= 2;
  /* The rest also need the operating system to save their registers. */
  __builtin_cpu_init();
  if (is_named(wanted, "AVX")) return __builtin_cpu_supports("avx");
  if (is_named(wanted, "AVX512F")) return __builtin_cpu_supports("avx512f");
  return !(is_named(wanted, "APX_F") || is_named(wanted, "EGPR")) || docc_saved_state() >> 19 & 1;
}
#else
unsigned long getauxval(unsigned long entry);

static bool is_present(const feature *wanted) { return getauxval(wanted->leaf) >> wanted->bit & 1; }
#endif

const char *docc_unsupported(void) {
  static const feature needed[] = {DOCC_FEATURES{0}};
  for (const feature *wanted = needed; wanted->name; wanted++)
    if (!is_present(wanted)) return wanted->name;
  return 0;
}

/* Linux refuses before 5.16, and if a thread's signal stack is too small for the unit's registers. */
bool docc_may_use_amx(void) {
#ifdef __x86_64__
  enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18, UNKNOWN = 0, GRANTED, REFUSED };
  static int answer;
  if (__atomic_load_n(&answer, __ATOMIC_RELAXED) == UNKNOWN) {
    /* The first answer stands, since a kernel that has begun without the unit cannot use it. */
    int unknown = UNKNOWN;
    bool refused = syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
    __atomic_compare_exchange_n(&answer, &unknown, refused ? REFUSED : GRANTED, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
  return __atomic_load_n(&answer, __ATOMIC_RELAXED) == GRANTED;
#else
  return false;
#endif
}
