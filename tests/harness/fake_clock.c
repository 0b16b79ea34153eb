/* The CPU launcher, with a clock that moves only as a test says. */
#define omp_get_wtime fake_time
#define THREADED
#include "launch_cpu.c"

int omp_in_parallel(void);

static _Atomic double now, own_work, delay, waited;
static _Atomic int shares;

/* The wait for the other threads shows once the team has ended. */
double fake_time(void) {
  if (!omp_in_parallel()) now = now + waited, waited = 0;
  return now;
}

int tbekit_tasks(Call *call, int64_t step, int64_t first, int64_t count, void *private) {
  if (first == 0) now = now + own_work;
  else waited = delay;
  shares++;
  return 0;
}

int tbekit_steps(Call *call) { return tbekit_share(call, 0, 2, 2, 0); }
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {}

/* How many threads work on a call made after `pause`, if the second would be `late`. */
int threads_in_call(double pause, double work, double late) {
  now = now + pause, own_work = work, delay = late, shares = 0, thread_limit = 2;
  tbekit_call(&(Call){0}, 0, 0);
  return shares;
}
