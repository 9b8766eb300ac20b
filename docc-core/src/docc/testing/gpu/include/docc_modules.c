/* Loading device code. The real code is only looked at: what runs is its source, built for the CPU. */
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "docc_gpu_host.h"

typedef struct {
  const docc_gpu_code *code;
  int image, device;
  void *library;
  const char *file; /* Of the library, mapped. */
  size_t file_bytes;
} module;

/* The vendor's file defines this: whether an ELF header is that of code for this GPU. */
static bool runs_here(const Elf64_Ehdr *header);

static int find_source(module *module, const void *image) {
  Dl_info owner;
  void *library = dladdr(image, &owner) ? dlopen(owner.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
  module->code = library ? dlsym(library, "docc_code") : NULL;
  for (module->image = 0; module->code && module->image < module->code->image_count; module->image++)
    if (module->code->images[module->image].code == image) return 0;
  return refuse(INVALID_VALUE, "the stand-in runs only code that docc has built");
}

/* Into the stand-in's own folder, under a name that depends on the source alone. */
static int compile(const char *source, char library[PATH_MAX]) {
  Dl_info self;
  dladdr(&docc_panel, &self);
  int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
  uint64_t hash = 0xcbf29ce484222325;
  for (const char *c = source; *c; c++) hash = (hash ^ *c) * 0x100000001b3;
  char script[PATH_MAX], stem[PATH_MAX], draft[PATH_MAX], text[PATH_MAX];
  snprintf(script, PATH_MAX, "%.*s/compile.sh", folder, self.dli_fname);
  snprintf(stem, PATH_MAX, "%.*s/%016llx", folder, self.dli_fname, (unsigned long long)hash);
  snprintf(draft, PATH_MAX, "%s-%d", stem, getpid());
  snprintf(text, PATH_MAX, "%s.cpp", draft);
  snprintf(library, PATH_MAX, "%s.so", stem);
  if (!access(library, R_OK)) return 0;

  FILE *file = fopen(text, "w");
  if (!file || (fputs(source, file) < 0) | fclose(file)) return refuse(INVALID_VALUE, "cannot write %s", text);
  pid_t child;
  int status;
  char *arguments[] = {"sh", script, draft, stem, NULL};
  if (posix_spawnp(&child, "sh", NULL, NULL, arguments, environ) || waitpid(child, &status, 0) < 0 || status)
    return refuse(INVALID_VALUE, "cannot compile %s for the CPU", text);
  return 0;
}

static int open_module(module *module, const void *image) {
  if (memcmp(image, ELFMAG, SELFMAG) || !runs_here(image))
    return refuse(NO_BINARY, "no kernel image is available for " DOCC_ARCHITECTURE);
  char path[PATH_MAX];
  int code = find_source(module, image);
  if (code || (code = compile(module->code->images[module->image].source, path))) return code;
  if (!(module->library = dlopen(path, RTLD_NOW))) return refuse(INVALID_VALUE, "%s", dlerror());
  struct stat facts;
  int file = open(path, O_RDONLY);
  fstat(file, &facts);
  module->file = mmap(NULL, module->file_bytes = facts.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  return 0;
}

/* A kernel's shared arrays are its function's static variables, whose symbols tell their bounds. */
static int find_arrays(kernel *kernel, const module *module) {
  struct link_map *loaded;
  dlinfo(module->library, RTLD_DI_LINKMAP, &loaded);
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)module->file;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(module->file + header->e_shoff);
  const char *section_names = module->file + sections[header->e_shstrndx].sh_offset;
  char prefix[256];
  size_t length = snprintf(prefix, sizeof prefix, "_ZZ%zu%sE", strlen(kernel->name), kernel->name), bytes = 0;
  for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
    if (!strcmp(section_names + section->sh_name, ".rodata"))
      kernel->constants = (region){(char *)loaded->l_addr + section->sh_addr, section->sh_size};
    if (section->sh_type != SHT_SYMTAB) continue;
    const Elf64_Sym *symbols = (const Elf64_Sym *)(module->file + section->sh_offset);
    const char *names = module->file + sections[section->sh_link].sh_offset;
    for (size_t n = 0; n < section->sh_size / sizeof *symbols; n++) {
      if (strncmp(names + symbols[n].st_name, prefix, length)) continue;
      if ((bytes += symbols[n].st_size) > MOST_SHARED_BYTES || kernel->array_count == MOST_SHARED_ARRAYS - 1)
        return refuse(INVALID_VALUE, "%s has too much shared memory", kernel->name);
      kernel->arrays[kernel->array_count++] = (region){(char *)loaded->l_addr + symbols[n].st_value, symbols[n].st_size};
    }
  }
  return 0;
}

static int open_kernel(kernel *kernel, const module *module, const char *name) {
  *kernel = (__typeof__(*kernel)){.function = dlsym(module->library, name), .device = module->device};
  for (int n = 0; n < module->code->kernel_count; n++) {
    const docc_kernel *entry = &module->code->kernels[n];
    if (kernel->function && !strcmp(entry->name, name)) {
      kernel->name = entry->name, kernel->threads = entry->threads;
      kernel->arguments = entry->pointers + entry->sizes + entry->reports;
      return find_arrays(kernel, module);
    }
  }
  return refuse(NOT_FOUND, "the module has no kernel %s", name);
}
