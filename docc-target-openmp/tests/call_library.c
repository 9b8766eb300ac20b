/* Calls a compiled library once, in a process of its own.
 *
 *     call_library LIBRARY THREADS [SIZE...]
 *
 * Standard input has each buffer as its length and its bytes. Standard output gets the bytes back.
 * Every buffer is an allocation of exactly its length, so that ASan sees a step beyond it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "docc_kernel.h"

enum { MOST = 1024 };

static void *allocate(int64_t length) {
  void *memory;
  if (posix_memalign(&memory, 64, length ? length : 1)) abort();
  return memset(memory, 0xFF, length);
}

static void enter(void *library, const char *entry, const char *sizing, docc_call *call) {
  int32_t (*run)(const docc_call *) = dlsym(library, entry);
  int64_t (*workspace)(const docc_call *) = dlsym(library, sizing);
  call->workspace = allocate(workspace(call));
  if (run(call)) abort();
  free(call->workspace);
}

int main(int count, char **words) {
  static void *buffers[MOST];
  static int64_t lengths[MOST], sizes[MOST];
  void *library = dlopen(words[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  for (int n = 3; n < count; n++) sizes[n - 3] = atoll(words[n]);

  int used = 0;
  for (; fread(&lengths[used], sizeof *lengths, 1, stdin); used++) {
    buffers[used] = allocate(lengths[used]);
    if (fread(buffers[used], 1, lengths[used], stdin) != (size_t)lengths[used]) abort();
  }
  docc_call call = {.buffers = buffers, .sizes = sizes, .threads = atoll(words[2])};
  enter(library, "docc_prepare", "docc_prepare_workspace", &call);
  enter(library, "docc_run", "docc_run_workspace", &call);
  for (int n = 0; n < used; n++) fwrite(buffers[n], 1, lengths[n], stdout);
  return 0;
}
