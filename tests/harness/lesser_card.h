/* Compiled into a launcher, this shows it a card with no memory pools and no clusters above 8. */
#ifndef __ASSEMBLER__
#undef _FORTIFY_SOURCE /* as in launcher.h, which comes too late here */
#include <dlfcn.h>
#include <stdint.h>

enum { LESSER_NOT_SUPPORTED = 801, LESSER_BAD_CLUSTER = 912 };
typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  struct { int64_t id; unsigned value[16]; } *attributes;
  unsigned count;
} LesserConfig;

static int (*real_attribute)(int *, int, int), (*real_clusters)(int *, void *, LesserConfig *);
static int (*real_launch)(LesserConfig *, void *, void **, void **);

static int is_too_large(LesserConfig *config) {
  return config->count && config->attributes->id == 4 && config->attributes->value[0] > 8;
}
static int lesser_attribute(int *value, int attribute, int device) {
  return attribute == 115 ? *value = 0 : real_attribute(value, attribute, device);
}
static int lesser_clusters(int *count, void *function, LesserConfig *config) {
  return is_too_large(config) ? *count = 0 : real_clusters(count, function, config);
}
static int lesser_launch(LesserConfig *config, void *function, void **arguments, void **extra) {
  return is_too_large(config) ? LESSER_BAD_CLUSTER : real_launch(config, function, arguments, extra);
}
static int not_supported(void) { return LESSER_NOT_SUPPORTED; }

static int is_named(const char *name, const char *start) {
  while (*start && *name == *start) name++, start++;
  return !*start;
}
static void *lesser_dlsym(void *driver, const char *name) {
  void *real = dlsym(driver, name);
  if (is_named(name, "cuDeviceGetAttribute")) return real_attribute = real, lesser_attribute;
  if (is_named(name, "cuOccupancyMaxActiveClusters")) return real_clusters = real, lesser_clusters;
  if (is_named(name, "cuLaunchKernelEx")) return real_launch = real, lesser_launch;
  if (is_named(name, "cuDeviceGetDefaultMemPool") || is_named(name, "cuMemAllocFromPool"))
    return not_supported;
  return real;
}
#define dlsym lesser_dlsym
#endif
