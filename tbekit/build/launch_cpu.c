/* Shares the tasks of a step among OpenMP's threads, which PyTorch uses too. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>
#include "launcher.h"

int tbekit_tasks(Call *call, int64_t step, int64_t first, int64_t count,
                 void *private); /* generated */

static int thread_limit;

EXPORT int __tvm_ffi_set_num_threads(void *module, Argument *args, int count, Argument *result) {
  thread_limit = args[0].value;
  return 0;
}

/* What the generated direct call cannot do itself: call through a pointer, and return one. */
typedef int64_t Word;
__attribute__((weak)) int tbekit_direct_call(Word, Word, Word, Word, Word *answer);

Word tbekit_apply(Word (*function)(Word, Word, Word, Word), Word a, Word b, Word c, Word d) {
  return function(a, b, c, d);
}

static Word direct_call(Word holder, Word args, Word count, Word keywords) {
  Word answer;
  tbekit_direct_call(holder, args, count, keywords, &answer);
  return answer;
}

EXPORT int __tvm_ffi_direct_call(void *module, Argument *args, int count, Argument *result) {
  *result = (Argument){.kind = 1, .value = tbekit_direct_call ? (Word)direct_call : 0};
  return 0;
}

int tbekit_call(Call *call, int64_t device, int64_t scratch_bytes) {
  void *scratch = scratch_bytes ? aligned_alloc(64, scratch_bytes) : NULL;
  if (scratch_bytes && !scratch) return fail("MemoryError", "no memory for the kernel's scratch");
  call->scratch = (uint64_t)scratch;
  int status = tbekit_steps(call);
  free(scratch);
  return status;
}

static int run_share(Call *call, int64_t step, int64_t tasks, int64_t bytes, int thread,
                     int threads) {
  void *private = bytes ? aligned_alloc(64, bytes) : NULL;
  if (bytes && !private) return 1;
  int64_t first = tasks * thread / threads, end = tasks * (thread + 1) / threads;
  femode_t own; /* A thread may have been set to flush subnormals, which would change the bits. */
  fegetmode(&own);
  fesetmode(FE_DFL_MODE);
  if (end > first) tbekit_tasks(call, step, first, end - first, private);
  fesetmode(&own);
  free(private);
  return 0;
}

#ifdef _OPENMP
#include <omp.h>
#pragma weak omp_pause_resource_all

/* A child would wait for ever on the parent's threads, so they end before a fork. Where OpenMP is
   too old for that (before 5.0), the child runs on one thread. */
static int pool_is_lost;
static void before_fork(void) {
  if (omp_pause_resource_all) omp_pause_resource_all(omp_pause_soft);
}
static void in_child(void) { pool_is_lost = !omp_pause_resource_all; }
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(before_fork, 0, in_child);
}

/* A team waits for its slowest thread, which on a busy machine can take a hundred times as long as
   the work. After two such stalls in a row, the caller works alone for ten times their length. */
static _Atomic double alone_until;
static _Atomic int stalls;

static int run_team(Call *call, int64_t step, int64_t tasks, int64_t bytes, int threads, int most) {
  double start = omp_get_wtime(), work_alone = 0;
  if (start < alone_until) return run_share(call, step, tasks, bytes, 0, 1);
  int failed = 0;
  /* The team keeps its size, since OpenMP ends the threads that a smaller one leaves out. */
#pragma omp parallel num_threads(threads) reduction(| : failed)
  {
    int thread = omp_get_thread_num(),
        busy = omp_get_num_threads() < most ? omp_get_num_threads() : most;
    double begun = omp_get_wtime();
    if (thread < busy) failed = run_share(call, step, tasks, bytes, thread, busy);
    if (thread == 0) work_alone = (omp_get_wtime() - begun) * busy;
  }
  double taken = omp_get_wtime() - start;
  stalls = taken > 1e-3 + 2 * work_alone ? stalls + 1 : 0;
  if (stalls > 1) alone_until = start + 11 * taken;
  return failed;
}
#endif

int tbekit_share(Call *call, int64_t step, int64_t tasks, int64_t most_threads, int64_t bytes) {
  int failed;
#ifdef _OPENMP
  int threads = pool_is_lost ? 1 : thread_limit ? thread_limit : omp_get_max_threads();
  if (threads > 1 && most_threads > 1)
    failed = run_team(call, step, tasks, bytes, threads, most_threads);
  else
#endif
    failed = run_share(call, step, tasks, bytes, 0, 1);
  return failed ? fail("MemoryError", "no memory for the kernel's working arrays") : 0;
}
