/* A libcuda.so.1 that describes one H100 and runs nothing, for the host's side of a GPU plan. It counts what it gets.
 */
#include <stdio.h>
#include <string.h>

long fake_loads, fake_launches;
_Thread_local const char* fake_last_kernel;

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuTensorMapEncodeTiled)

int cuGetExportTable(void) { return 1; } /* NVRTC asks, for a cache of its own */
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Fake H100"), 0; }
int cuDevicePrimaryCtxRetain(void** context) { return *context = &fake_loads, 0; }
int cuCtxGetCurrent(void** context) { return *context = &fake_loads, 0; }
int cuFuncGetAttribute(int* value) { return *value = 0, 0; }
int cuGetErrorString(int code, const char** text) { return *text = code == 200 ? "not a binary" : "", 0; }

int cuDeviceGetAttribute(int* value, int which) {
  static const int values[] = {[16] = 132, [36] = 2619000, [37] = 5120, [38] = 50 << 20, [75] = 9, [97] = 232448};
  return *value = values[which], 0;
}

int cuModuleLoadData(void** module, const char* image) {
  *module = &fake_loads;
  return memcmp(image, "\177ELF", 4) == 0 ? 0 : 200;
}

/* A function is its name. The library loads one kernel at a time. */
int cuModuleGetFunction(void** function, void* module, const char* name) {
  static char names[256][32];
  *function = names[fake_loads++ % 256];
  return snprintf(*function, sizeof *names, "%s", name), !module;
}

int cuLaunchKernelEx(const void* configuration, const char* function) {
  __atomic_add_fetch(&fake_launches, 1, __ATOMIC_RELAXED);
  fake_last_kernel = function;
  return !configuration;
}
