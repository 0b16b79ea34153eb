/* What the generated entry function and both launchers share. It comes before other headers. */
#undef _FORTIFY_SOURCE /* its checked functions are not among the imports; -U loses to -Wp,-D */
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct { int32_t kind, padding; int64_t value; } Argument;
typedef struct { uint64_t scratch; void *stream, *device; uint64_t tensors[]; } Call;

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
int tbekit_steps(Call *call); /* generated: starts each step in turn */

static int fail(const char *kind, const char *message) {
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

int tbekit_refuse(const char *message) { return fail("ValueError", message); }
