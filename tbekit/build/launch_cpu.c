/* Shares the tasks of a step among OpenMP's threads, which PyTorch uses too. */
#define _GNU_SOURCE
#include "launcher.h"
#include <dlfcn.h>
#include <fenv.h>
#include <stdlib.h>

int tbekit_tasks(Call *call, int64_t step, int64_t first, int64_t count,
                 void *private); /* generated */

static int thread_limit, usable_cores; /* 0 where they are not set */

EXPORT int __tvm_ffi_set_num_threads(void *module, Argument *args, int count, Argument *result) {
  thread_limit = args[0].value;
  usable_cores = count > 1 ? args[1].value : 0;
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

#ifdef THREADED
/* GNU OpenMP's own interface, which LLVM's offers too. With pragmas, each compiler would bring in
   a runtime of its own. */
void GOMP_parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_max_threads(void), omp_get_num_threads(void), omp_get_thread_num(void);
double omp_get_wtime(void);
__attribute__((weak)) int omp_pause_resource_all(int kind);
enum { PAUSE_SOFT = 1 };
/* What pthread_atfork expands to. The handle drops the handlers when this library is unloaded. */
int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void *handle);
extern void *__dso_handle;

/* A child would wait for ever on the parent's threads, so they end before a fork. Where OpenMP is
   too old for that (before 5.0), the child runs on one thread. This serves hosts without Python;
   runtime/threads.py does the same for workers that outlive the last loaded kernel. */
static int pool_is_lost;
static void before_fork(void) {
  if (omp_pause_resource_all) omp_pause_resource_all(PAUSE_SOFT);
}
static void in_child(void) { pool_is_lost = !omp_pause_resource_all; }
__attribute__((constructor)) static void watch_forks(void) {
  __register_atfork(before_fork, 0, in_child, __dso_handle);
}

/* OpenMP keeps a count for each thread. PyTorch sets a new thread's only when it is first asked. */
static void ask_pytorch(void) {
  void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!torch) return;
  int (*get_num_threads)(void) = dlsym(torch, "_ZN2at15get_num_threadsEv");
  if (get_num_threads) get_num_threads();
  dlclose(torch);
}

static int team_size(void) {
  static __thread int has_asked;
  if (pool_is_lost) return 1;
  if (thread_limit) return thread_limit;
  if (omp_get_max_threads() > 1 && !has_asked) has_asked = 1, ask_pytorch();
  int threads = omp_get_max_threads();
  return usable_cores && usable_cores < threads ? usable_cores : threads;
}

typedef struct {
  Call *call;
  int64_t step, tasks, bytes, most_threads;
  double work_alone;
  _Atomic int failed;
} Team;

static void run_member(void *data) {
  Team *team = data;
  int thread = omp_get_thread_num(), busy = omp_get_num_threads();
  if (busy > team->most_threads) busy = team->most_threads;
  double begun = omp_get_wtime();
  if (thread < busy && run_share(team->call, team->step, team->tasks, team->bytes, thread, busy))
    team->failed = 1;
  if (thread == 0) team->work_alone = (omp_get_wtime() - begun) * busy;
}

/* A team waits for its slowest thread, which on a busy machine can take a hundred times as long as
   the work. After two such stalls in a row, the caller works alone for ten times their length. */
static _Atomic double alone_until;
static _Atomic int stalls;

static int run_team(Call *call, int64_t step, int64_t tasks, int64_t bytes, int threads, int most) {
  double start = omp_get_wtime();
  if (start < alone_until) return run_share(call, step, tasks, bytes, 0, 1);
  Team team = {call, step, tasks, bytes, most};
  /* The team keeps its size, since OpenMP ends the threads that a smaller one leaves out. */
  GOMP_parallel(run_member, &team, threads, 0);
  double taken = omp_get_wtime() - start;
  stalls = taken > 1e-3 + 2 * team.work_alone ? stalls + 1 : 0;
  if (stalls > 1) alone_until = start + 11 * taken;
  return team.failed;
}
#endif

int tbekit_share(Call *call, int64_t step, int64_t tasks, int64_t most_threads, int64_t bytes) {
  int failed;
#ifdef THREADED
  int threads = most_threads > 1 ? team_size() : 1;
  if (threads > 1)
    failed = run_team(call, step, tasks, bytes, threads, most_threads);
  else
#endif
    failed = run_share(call, step, tasks, bytes, 0, 1);
  return failed ? fail("MemoryError", "no memory for the kernel's working arrays") : 0;
}
