/* Launches the embedded machine code through the driver, which is opened at the first call. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include "launcher.h"

enum { MOST_DEVICES = 64, MOST_CUBINS = 4, MOST_STEPS = 64 };
enum { DL_CUDA = 2, KEPT_POOL_BYTES = 64 << 20 };
/* The driver's own numbers and layouts, so that linking needs no CUDA headers. */
enum {
  CLUSTER_SIZE = 4,
  EARLY_START = 6,
  SHARED_LIMIT = 8,
  LARGE_CLUSTERS = 14,
  MOST_SHARED = 97,
  POOL_KEEPS = 4,
  RELAXED = 2
};
typedef struct {
  int64_t id;
  unsigned value[16];
} Attribute;
typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  Attribute *attributes;
  unsigned count;
} Config;

#define DRIVER(F) \
  F(cuInit, (unsigned)) \
  F(cuGetErrorString, (int, const char **)) \
  F(cuDeviceGetAttribute, (int *, int, int)) \
  F(cuDevicePrimaryCtxRetain, (void **, int)) \
  F(cuCtxGetCurrent, (void **)) \
  F(cuCtxPushCurrent_v2, (void *)) \
  F(cuCtxPopCurrent_v2, (void **)) \
  F(cuThreadExchangeStreamCaptureMode, (int *)) \
  F(cuLibraryLoadData, \
    (void **, const void *, void *, void *, unsigned, void *, void *, unsigned)) \
  F(cuLibraryGetKernel, (void **, void *, const char *)) \
  F(cuKernelSetAttribute, (int, int, void *, int)) \
  F(cuKernelGetFunction, (void **, void *)) \
  F(cuLaunchKernelEx, (Config *, void *, void **, void **)) \
  F(cuDeviceGetDefaultMemPool, (void **, int)) \
  F(cuMemPoolGetAttribute, (void *, int, void *)) \
  F(cuMemPoolSetAttribute, (void *, int, void *)) \
  F(cuMemAllocFromPoolAsync, (uint64_t *, size_t, void *, void *)) \
  F(cuMemFreeAsync, (uint64_t, void *))
#define DECLARE(name, parameters) static int(*name) parameters;
#define FIND(name, parameters) \
  if (!(name = dlsym(driver, #name))) \
    return fail("RuntimeError", "the NVIDIA driver is too old: it lacks " #name);
#define TRY(call) \
  do { \
    int code = call; \
    if (code) return failed(#call, code); \
  } while (0)
DRIVER(DECLARE)

extern const char *tbekit_cubins[]; /* step n is in the one at n modulo their number */
void *TVMFFIEnvGetStream(int device_type, int device);

typedef struct {
  int number, most_shared;
  _Atomic int ready; /* 1 once it is open, and 2 once its pool is too */
  void *context, *pool;
  void *_Atomic kernels[MOST_STEPS];
} Device;
static Device devices[MOST_DEVICES];
static void *libraries[MOST_CUBINS];
static int loaded;
static pthread_mutex_t setup = PTHREAD_MUTEX_INITIALIZER;

static int failed(const char *call, int code) {
  const char *reason = "unknown error";
  char message[300];
  cuGetErrorString(code, &reason);
  snprintf(message, sizeof message, "CUDA error %d (%s) in %.*s", code, reason,
           (int)__builtin_strcspn(call, "("), call);
  return fail("RuntimeError", message);
}

static int open_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return fail("RuntimeError", "no GPU: the NVIDIA driver was not found");
  DRIVER(FIND)
  TRY(cuInit(0));
  return 0;
}

static int open_device(Device *device, int number, int needs_pool) {
  uint64_t keeps;
  device->number = number;
  TRY(cuDevicePrimaryCtxRetain(&device->context, number));
  TRY(cuDeviceGetAttribute(&device->most_shared, MOST_SHARED, number));
  for (; tbekit_cubins[loaded]; loaded++)
    TRY(cuLibraryLoadData(&libraries[loaded], tbekit_cubins[loaded], 0, 0, 0, 0, 0, 0));
  if (needs_pool) { /* Left as it is, the pool would unmap its memory at every synchronisation. */
    TRY(cuDeviceGetDefaultMemPool(&device->pool, number));
    TRY(cuMemPoolGetAttribute(device->pool, POOL_KEEPS, &keeps));
    if (keeps < KEPT_POOL_BYTES)
      TRY(cuMemPoolSetAttribute(device->pool, POOL_KEEPS, &(uint64_t){KEPT_POOL_BYTES}));
  }
  device->ready = 1 + needs_pool;
  return 0;
}

static int prepare(Device *device, int number, int needs_pool) {
  int mode = RELAXED; /* The first call may come while a graph is being captured. */
  pthread_mutex_lock(&setup);
  int status = loaded ? 0 : open_driver();
  if (!status && device->ready <= needs_pool) {
    cuThreadExchangeStreamCaptureMode(&mode);
    status = open_device(device, number, needs_pool);
    cuThreadExchangeStreamCaptureMode(&mode);
  }
  pthread_mutex_unlock(&setup);
  return status;
}

static int run_steps(Call *call, Device *device, int64_t scratch_bytes) {
  if (!scratch_bytes) return tbekit_steps(call);
  TRY(cuMemAllocFromPoolAsync(&call->scratch, scratch_bytes, device->pool, call->stream));
  int status = tbekit_steps(call), code = cuMemFreeAsync(call->scratch, call->stream);
  return status || !code ? status : failed("cuMemFreeAsync", code);
}

int tbekit_call(Call *call, int64_t number, int64_t scratch_bytes) {
  if (number < 0 || number >= MOST_DEVICES)
    return fail("ValueError", "the GPU's number is out of range");
  Device *device = call->device = &devices[number];
  void *current;
  int needs_pool = scratch_bytes > 0;
  if (device->ready <= needs_pool && prepare(device, number, needs_pool)) return -1;
  call->stream = TVMFFIEnvGetStream(DL_CUDA, number);
  TRY(cuCtxGetCurrent(&current));
  if (current == device->context) return run_steps(call, device, scratch_bytes);
  TRY(cuCtxPushCurrent_v2(device->context));
  int status = run_steps(call, device, scratch_bytes);
  cuCtxPopCurrent_v2(&current);
  return status;
}

typedef struct {
  int64_t blocks, threads, shared, cluster, most_shared, most_cluster, starts_early, count;
  int64_t arguments[];
} Launch;

int tbekit_launch(Call *call, int64_t step, Launch *launch) {
  Device *device = call->device;
  void *kernel = step < MOST_STEPS ? device->kernels[step] : NULL, *arguments[launch->count];
  if (!launch->blocks) return 0;
  if (launch->blocks > INT32_MAX) return fail("ValueError", "too many rows for a CUDA grid");
  if (!kernel) {
    char name[24];
    snprintf(name, sizeof name, "step%d", (int)step);
    TRY(cuLibraryGetKernel(&kernel, libraries[step % loaded], name));
    if (launch->most_shared > 48 * 1024)
      TRY(cuKernelSetAttribute(SHARED_LIMIT, device->most_shared, kernel, device->number));
    if (launch->most_cluster > 8)
      TRY(cuKernelSetAttribute(LARGE_CLUSTERS, 1, kernel, device->number));
    TRY(cuKernelGetFunction(&kernel, kernel)); /* which launches sooner */
    if (step < MOST_STEPS) device->kernels[step] = kernel;
  }
  Attribute attributes[2];
  Config config = {
      {launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared, call->stream, attributes, 0};
  if (launch->cluster > 1)
    attributes[config.count++] = (Attribute){CLUSTER_SIZE, {launch->cluster, 1, 1}};
  if (launch->starts_early) attributes[config.count++] = (Attribute){EARLY_START, {1}};
  for (int64_t i = 0; i < launch->count; i++) arguments[i] = &launch->arguments[i];
  TRY(cuLaunchKernelEx(&config, kernel, arguments, 0));
  return 0;
}
