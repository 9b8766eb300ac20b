/* Checks the CPU for the extensions in DOCC_FEATURES, which cpu.py lists. */
#include "docc_kernel.h"

typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit;
} feature;

#ifdef __x86_64__
#include <cpuid.h>

static bool is_present(const feature *wanted) {
  unsigned words[4];
  if (!__get_cpuid_count(wanted->leaf, wanted->subleaf, words, words + 1, words + 2, words + 3))
    return false;
  /* These two also need the operating system to save their registers. */
  __builtin_cpu_init();
  if (!__builtin_strcmp(wanted->name, "AVX")) return __builtin_cpu_supports("avx");
  if (!__builtin_strcmp(wanted->name, "AVX512F")) return __builtin_cpu_supports("avx512f");
  return words[wanted->word] >> wanted->bit & 1;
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
