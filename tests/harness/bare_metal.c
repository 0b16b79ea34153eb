/* Calls a kernel with no operating system, and stands in for the libraries that it links to. */
#include <stddef.h>
#include <stdint.h>
#include <x86intrin.h>

typedef struct {
  int64_t finished, instructions;
  int (*run)(void *module, void *arguments, int count, void *result);
  int64_t count, arguments[];
} Job;

/* Bochs can preload only a little memory, so the rest comes from an ATA disk. */
static void read_sector(void *to) {
  static long sector;
  char command[] = {1, sector, sector >> 8, sector >> 16, 0xe0, 0x20}, status;
  for (int i = 0; i < 6; i++) __asm__ volatile("outb %0, %w1" ::"a"(command[i]), "d"(0x1f2 + i));
  do __asm__ volatile("inb %w1, %0" : "=a"(status) : "d"(0x1f7));
  while ((status & 0x88) != 0x08);
  long words = 256;
  __asm__ volatile("rep insw" : "+D"(to), "+c"(words) : "d"(0x1f0) : "memory");
  sector++;
}

void _start(void) {
  /* Each piece of memory follows a sector with its start and end. */
  for (char *span[64]; read_sector(span), span[0];)
    for (char *at = span[0]; at < span[1]; at += 512) read_sector(at);
  Job *job = (Job *)JOB;
  int64_t result[2], begun = __rdtsc(); /* Bochs's clock ticks once for each instruction */
  job->finished = job->run(NULL, job->arguments, job->count, result) == 0;
  job->instructions = __rdtsc() - begun;
  __asm__ volatile("xchg %%bx, %%bx" ::: "memory"); /* stops in Bochs's debugger */
}

void *memcpy(void *to, const void *from, size_t count) {
  for (size_t i = 0; i < count; i++) ((char *)to)[i] = ((const char *)from)[i];
  return to;
}

void *memset(void *to, int byte, size_t count) {
  for (size_t i = 0; i < count; i++) ((char *)to)[i] = byte;
  return to;
}

void *aligned_alloc(size_t alignment, size_t bytes) {
  static char *next = (char *)HEAP;
  return (next += bytes) - bytes;
}

void free(void *block) {}
void fegetmode(void *mode) {}
void fesetmode(void *mode) {}
int omp_get_max_threads(void) { return 1; }
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {}
