/* A libcuda.so.1 that describes one H100, runs nothing, and prints each launch with the bytes of its parameters. */
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  char name[64];
  uint64_t code_hash;
  int parameters, sizes[64];
} Function;

typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

enum { CLUSTER_DIMENSION = 4, DEPENDENT_LAUNCH = 6 };
enum { SIZED_RECORD = 4, PARAMETER_RECORD = 0x17 };

static int context;

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuFuncSetAttribute)

int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Fake H100"), 0; }
int cuDevicePrimaryCtxRetain(void** retained) { return *retained = &context, 0; }
int cuCtxGetCurrent(void** current) { return *current = &context, 0; }
int cuFuncGetAttribute(int* value) { return *value = 0, 0; }
int cuGetErrorString(int code, const char** text) { return *text = code ? "the binary lacks the function" : "", 0; }

int cuDeviceGetAttribute(int* value, int which) {
  static const int values[256] = {[16] = 132, [36] = 2619000, [37] = 5120, [38] = 50 << 20, [75] = 9, [97] = 232448};
  return *value = values[which], 0;
}

/* A module is a copy of its binary, up to the end of the table of sections. */
int cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
  const size_t size = image->e_shoff + image->e_shnum * sizeof(Elf64_Shdr);
  return *module = memcpy(malloc(size), image, size), 0;
}

static const unsigned char* find_section(const Elf64_Ehdr* image, const char* kind, const char* name, size_t* size) {
  const char* start = (const char*)image;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(start + image->e_shoff);
  char wanted[128];
  snprintf(wanted, sizeof wanted, "%s.%s", kind, name);
  for (int i = 0; i < image->e_shnum; ++i)
    if (!strcmp(start + sections[image->e_shstrndx].sh_offset + sections[i].sh_name, wanted))
      return *size = sections[i].sh_size, (const unsigned char*)start + sections[i].sh_offset;
  return NULL;
}

/* The sizes of the parameters come from the binary, as they do in the real driver. */
int cuModuleGetFunction(Function** found, const Elf64_Ehdr* module, const char* name) {
  size_t code_size, info_size;
  const unsigned char* code = find_section(module, ".text", name, &code_size);
  const unsigned char* info = find_section(module, ".nv.info", name, &info_size);
  if (!code || !info) return 500;
  Function* function = *found = calloc(1, sizeof(Function));
  snprintf(function->name, sizeof function->name, "%s", name);
  function->code_hash = 0xcbf29ce484222325;
  for (size_t i = 0; i < code_size; ++i) function->code_hash = (function->code_hash ^ code[i]) * 0x100000001b3;
  for (const unsigned char* at = info; at < info + info_size; at += 4) {
    if (at[0] != SIZED_RECORD) continue;
    if (at[1] == PARAMETER_RECORD) function->sizes[at[8]] = (at[14] | at[15] << 8) >> 2, ++function->parameters;
    at += at[2] | at[3] << 8;
  }
  return 0;
}

/* A tensor map is the arguments that it was made from. */
int cuTensorMapEncodeTiled(uint64_t* map, int dtype, unsigned rank, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  const unsigned char settings[] = {dtype, rank, interleave, swizzle, promotion, fill};
  memset(map, 0, 128);
  map[0] = address;
  memcpy(map + 1, settings, sizeof settings);
  memcpy(map + 2, sizes, rank * sizeof *sizes);
  memcpy(map + 6, strides, (rank - 1) * sizeof *strides);
  memcpy(map + 9, box, rank * sizeof *box);
  memcpy(map + 11, steps, rank * sizeof *steps);
  return 0;
}

/* Each parameter is printed as 32-bit words in hexadecimal, in the order of memory. */
int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, const uint32_t** parameters) {
  unsigned cluster[3] = {1, 1, 1}, dependent = 0;
  for (const LaunchAttribute* each = config->attributes; each < config->attributes + config->attribute_count; ++each) {
    if (each->id == CLUSTER_DIMENSION) memcpy(cluster, each->value, sizeof cluster);
    if (each->id == DEPENDENT_LAUNCH) dependent = each->value[0];
  }
  const unsigned *grid = config->grid, *block = config->block;
  printf("    %s code=%016lx grid=%u,%u,%u block=%u,%u,%u cluster=%u,%u,%u shared=%u dependent=%u stream=%p\n",
         function->name, function->code_hash, grid[0], grid[1], grid[2], block[0], block[1], block[2], cluster[0],
         cluster[1], cluster[2], config->shared_bytes, dependent, config->stream);
  for (int i = 0; i < function->parameters; ++i) {
    printf("      %d:", i);
    for (int word = 0; word < function->sizes[i] / 4; ++word) printf(" %x", parameters[i][word]);
    printf("\n");
  }
  return fflush(stdout);
}
