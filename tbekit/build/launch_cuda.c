/* Launches the embedded machine code through the driver, which is opened at the first call. */
#include "launcher.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_DEVICES = 64 }; /* The build defines MOST_CUBINS and PORTABLE_CLUSTER. */
enum { DL_CUDA = 2, KEPT_POOL_BYTES = 64 << 20 };
/* The driver's own numbers and layouts, so that linking needs no CUDA headers. */
enum {
  CLUSTER_SIZE = 4,
  EARLY_START = 6,
  SHARED_LIMIT = 8,
  LARGE_CLUSTERS = 14,
  MOST_SHARED = 97,
  HAS_POOLS = 115,
  POOL_KEEPS = 4,
  NO_TIMING = 2,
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
  F(cuMemFreeAsync, (uint64_t, void *)) \
  F(cuMemAlloc_v2, (uint64_t *, size_t)) \
  F(cuMemFree_v2, (uint64_t)) \
  F(cuEventCreate, (void **, unsigned)) \
  F(cuEventRecord, (void *, void *)) \
  F(cuEventSynchronize, (void *)) \
  F(cuStreamWaitEvent, (void *, void *, unsigned)) \
  F(cuStreamIsCapturing, (void *, int *)) \
  F(cuOccupancyMaxActiveClusters, (int *, void *, Config *))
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
extern const int64_t tbekit_step_count;
void *TVMFFIEnvGetStream(int device_type, int device);

typedef struct {
  void *_Atomic kernel;
  _Atomic int64_t answer; /* twice the last geometry that was asked about, plus 1 if it runs */
} Step;
typedef struct {
  int number, most_shared, has_pools;
  _Atomic int ready; /* 1 once it is open, and 2 once it can give scratch memory too */
  void *context, *pool;
  Step *steps;
  uint64_t block, block_bytes; /* without pools: the scratch memory that calls take in turn */
  void *block_is_free;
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

static int open_scratch(Device *device) {
  uint64_t keeps;
  TRY(cuDeviceGetAttribute(&device->has_pools, HAS_POOLS, device->number));
  if (!device->has_pools) return 0;
  /* Left as it is, the pool would unmap its memory at every synchronisation. */
  TRY(cuDeviceGetDefaultMemPool(&device->pool, device->number));
  TRY(cuMemPoolGetAttribute(device->pool, POOL_KEEPS, &keeps));
  if (keeps < KEPT_POOL_BYTES)
    TRY(cuMemPoolSetAttribute(device->pool, POOL_KEEPS, &(uint64_t){KEPT_POOL_BYTES}));
  return 0;
}

static int open_device(Device *device, int number, int needs_scratch) {
  device->number = number;
  if (!device->steps && !(device->steps = calloc(tbekit_step_count, sizeof(Step))))
    return fail("MemoryError", "no memory for the kernel's steps");
  TRY(cuDevicePrimaryCtxRetain(&device->context, number));
  TRY(cuDeviceGetAttribute(&device->most_shared, MOST_SHARED, number));
  for (; tbekit_cubins[loaded]; loaded++)
    TRY(cuLibraryLoadData(&libraries[loaded], tbekit_cubins[loaded], 0, 0, 0, 0, 0, 0));
  if (needs_scratch && open_scratch(device)) return -1;
  device->ready = 1 + needs_scratch;
  return 0;
}

static int prepare(Device *device, int number, int needs_scratch) {
  int mode = RELAXED; /* The first call may come while a graph is being captured. */
  pthread_mutex_lock(&setup);
  int status = loaded ? 0 : open_driver();
  if (!status && device->ready <= needs_scratch) {
    cuThreadExchangeStreamCaptureMode(&mode);
    status = open_device(device, number, needs_scratch);
    cuThreadExchangeStreamCaptureMode(&mode);
  }
  pthread_mutex_unlock(&setup);
  return status;
}

/* Makes a device current. Returns 1 if its context has to be popped again, or -1 on an error. */
static int enter(int64_t number, int needs_scratch) {
  if (number < 0 || number >= MOST_DEVICES)
    return fail("ValueError", "the GPU's number is out of range");
  Device *device = &devices[number];
  void *current;
  if (device->ready <= needs_scratch && prepare(device, number, needs_scratch)) return -1;
  TRY(cuCtxGetCurrent(&current));
  if (current == device->context) return 0;
  TRY(cuCtxPushCurrent_v2(device->context));
  return 1;
}

static void leave(int pushed) {
  if (pushed) cuCtxPopCurrent_v2(&(void *){0});
}

static int run_with_pool(Call *call, Device *device, int64_t bytes) {
  TRY(cuMemAllocFromPoolAsync(&call->scratch, bytes, device->pool, call->stream));
  int status = tbekit_steps(call), code = cuMemFreeAsync(call->scratch, call->stream);
  return status || !code ? status : failed("cuMemFreeAsync", code);
}

/* Calls wait on the device for their turn at one block. A captured one keeps memory of its own. */
static int run_with_block(Call *call, Device *device, uint64_t bytes) {
  int capturing;
  TRY(cuStreamIsCapturing(call->stream, &capturing));
  if (capturing) {
    TRY(cuMemAlloc_v2(&call->scratch, bytes));
    return tbekit_steps(call);
  }
  if (!device->block_is_free) TRY(cuEventCreate(&device->block_is_free, NO_TIMING));
  if (device->block_bytes < bytes) {
    TRY(cuEventSynchronize(device->block_is_free));
    if (device->block_bytes) TRY(cuMemFree_v2(device->block));
    device->block_bytes = 0;
    uint64_t size = bytes + bytes / 2; /* with room to grow, if the card has it */
    if (cuMemAlloc_v2(&device->block, size)) {
      size = bytes;
      TRY(cuMemAlloc_v2(&device->block, size));
    }
    device->block_bytes = size;
  }
  TRY(cuStreamWaitEvent(call->stream, device->block_is_free, 0));
  call->scratch = device->block;
  int status = tbekit_steps(call);
  TRY(cuEventRecord(device->block_is_free, call->stream));
  return status;
}

static int run_steps(Call *call, Device *device, int64_t scratch_bytes) {
  if (!scratch_bytes) return tbekit_steps(call);
  if (device->has_pools) return run_with_pool(call, device, scratch_bytes);
  int mode = RELAXED;
  pthread_mutex_lock(&setup);
  cuThreadExchangeStreamCaptureMode(&mode);
  int status = run_with_block(call, device, scratch_bytes);
  cuThreadExchangeStreamCaptureMode(&mode);
  pthread_mutex_unlock(&setup);
  return status;
}

int tbekit_call(Call *call, int64_t number, int64_t scratch_bytes) {
  int pushed = enter(number, scratch_bytes > 0);
  if (pushed < 0) return -1;
  call->device = &devices[number];
  call->stream = TVMFFIEnvGetStream(DL_CUDA, number);
  int status = run_steps(call, call->device, scratch_bytes);
  leave(pushed);
  return status;
}

typedef struct {
  int64_t blocks, threads, shared, cluster, most_shared, most_cluster, starts_early, count;
  int64_t arguments[];
} Launch;

static int find_kernel(Device *device, int64_t step, Launch *launch) {
  void *kernel;
  char name[24];
  if (device->steps[step].kernel) return 0;
  snprintf(name, sizeof name, "step%d", (int)step);
  TRY(cuLibraryGetKernel(&kernel, libraries[step % loaded], name));
  if (launch->most_shared > 48 * 1024)
    TRY(cuKernelSetAttribute(SHARED_LIMIT, device->most_shared, kernel, device->number));
  if (launch->most_cluster > PORTABLE_CLUSTER) /* If this is refused, tbekit_admits finds out. */
    cuKernelSetAttribute(LARGE_CLUSTERS, 1, kernel, device->number);
  TRY(cuKernelGetFunction(&kernel, kernel)); /* which launches sooner */
  device->steps[step].kernel = kernel;
  return 0;
}

static Config config_of(Launch *launch, void *stream, Attribute attributes[2]) {
  Config config = {
      {launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared, stream, attributes, 0};
  if (launch->cluster > 1)
    attributes[config.count++] = (Attribute){CLUSTER_SIZE, {launch->cluster, 1, 1}};
  return config;
}

/* Whether the card has room for a cluster of this launch. Any other failure comes up again in the
   call itself, which reports it. */
int tbekit_admits(int64_t number, int64_t step, Launch *launch) {
  if (launch->cluster <= PORTABLE_CLUSTER || number < 0 || number >= MOST_DEVICES) return 1;
  Device *device = &devices[number];
  int64_t geometry = launch->shared << 24 | launch->threads << 8 | launch->cluster;
  int64_t answer = device->ready ? device->steps[step].answer : 0;
  if (answer >> 1 == geometry) return answer & 1;
  int pushed = enter(number, 0), clusters = 1;
  if (pushed < 0) return 1;
  if (!find_kernel(device, step, launch)) {
    Attribute attributes[2];
    launch->blocks = launch->cluster;
    Config config = config_of(launch, NULL, attributes);
    if (cuOccupancyMaxActiveClusters(&clusters, device->steps[step].kernel, &config)) clusters = 0;
    device->steps[step].answer = geometry << 1 | (clusters > 0);
  }
  leave(pushed);
  return clusters > 0;
}

int tbekit_launch(Call *call, int64_t step, Launch *launch) {
  Device *device = call->device;
  void *arguments[launch->count];
  if (!launch->blocks) return 0;
  if (launch->blocks > INT32_MAX) return fail("ValueError", "too many rows for a CUDA grid");
  if (find_kernel(device, step, launch)) return -1;
  Attribute attributes[2];
  Config config = config_of(launch, call->stream, attributes);
  if (launch->starts_early) attributes[config.count++] = (Attribute){EARLY_START, {1}};
  for (int64_t i = 0; i < launch->count; i++) arguments[i] = &launch->arguments[i];
  TRY(cuLaunchKernelEx(&config, device->steps[step].kernel, arguments, 0));
  return 0;
}
