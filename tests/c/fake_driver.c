/* A libcuda.so.1 that describes one H100 and runs nothing, for the host's side of a GPU plan. It counts what it gets.
 * Its client may set the variables of the second group. */
#include <stdio.h>
#include <string.h>

long fake_loads, fake_launches;
_Thread_local const char* fake_last_kernel;
long fake_retains, fake_pushes, fake_library_loads;

long fake_gpus = 1, fake_version = 13000;
long fake_other_context = -1; /* the device of a current context that is not primary, or -2 if none is current */

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuTensorMapEncodeTiled)

int cuGetExportTable(void) { return 1; } /* NVRTC asks, for a cache of its own */
int cuDeviceGetCount(int* count) { return *count = fake_gpus, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Fake H100"), 0; }
int cuDriverGetVersion(int* version) { return *version = fake_version, 0; }
int cuCtxPushCurrent_v2(void) { return ++fake_pushes, 0; }
int cuCtxGetDevice(int* device) { return *device = fake_other_context, 0; }
int cuFuncGetAttribute(int* value) { return *value = 0, 0; }
int cuGetErrorString(int code, const char** text) { return *text = code == 200 ? "not a binary" : "", 0; }

/* Only the first GPU has memory for a context. */
int cuDevicePrimaryCtxRetain(void** context, int device) {
  return ++fake_retains, *context = &fake_loads, device ? 2 : 0;
}

int cuCtxGetCurrent(void** context) {
  *context = fake_other_context == -1 ? &fake_loads : fake_other_context < 0 ? NULL : &fake_other_context;
  return 0;
}

int cuLibraryLoadData(void) { return ++fake_library_loads, 0; }
int cuLibraryGetKernel(const char** kernel, void* library, const char* name) {
  return (void)library, *kernel = name, 0;
}

int cuDeviceGetAttribute(int* value, int which) {
  static const int values[] = {[16] = 132, [36] = 2619000, [37] = 5120, [38] = 50 << 20, [75] = 9, [97] = 232448};
  return *value = values[which], 0;
}

int cuModuleLoadData(void** module, const char* image) {
  *module = &fake_loads;
  return memcmp(image, "\177ELF", 4) == 0 && fake_version >= 13000 ? 0 : 200;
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
