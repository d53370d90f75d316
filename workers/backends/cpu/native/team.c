// Runs calls in order, each cut into tasks that the threads share.
//
// At a barrier, a thread that has lost its core to another process would stop all the others. Here
// they take its tasks, redo the one that it is in, and go on without it. What it then computes from
// newer inputs is thrown away, since only one thread may ever write a task's result.

#include <omp.h>
#include <sched.h>

#include "kernels.h"

#define ROUND_TASKS 2048
#define PATIENCE_S 10e-6

static int advance(claim c, uint32_t to) {
  uint32_t state = atomic_load(c.state);
  while (state < c.base + to)
    if (atomic_compare_exchange_weak(c.state, &state, c.base + to)) return 1;
  return 0;
}

int may_write(claim *c) { return c->is_writing = advance(*c, WRITING); }

static void work_on(const call *call, range rows, int64_t task, claim c) {
  call->work(call->arguments, rows, task, &c);
  if (c.is_writing) atomic_store_explicit(c.state, c.base + DONE, memory_order_release);
}

static void join_round(const call *call, range rows, int64_t first, int count,
                       _Atomic uint32_t *states, uint32_t base) {
  int thread = omp_get_thread_num(), threads = omp_get_num_threads();
  int start = count * thread / threads, own = count * (thread + 1) / threads - start;
  // Its own share goes forwards, as its memory is fetched. Others are helped from their far ends.
  for (int i = 0; i < count; i++) {
    int task = i < own ? start + i : (start + own + count - 1 - i) % count;
    claim c = {&states[task], base};
    if (advance(c, TAKEN)) work_on(call, rows, first + task, c);
  }
  for (int task = 0; task < count; task++) {
    claim c = {&states[task], base};
    for (double since_s = 0; atomic_load(c.state) < base + DONE;) {
      if (!since_s) since_s = omp_get_wtime();
      if (omp_get_wtime() - since_s < PATIENCE_S) continue;
      if (advance(c, REDONE)) work_on(call, rows, first + task, c);
      else sched_yield();
    }
  }
}

// Any `progress` rises with each call.
void run(const call *calls, int64_t count, int64_t first_row, int64_t end_row, volatile int64_t *progress) {
  range rows = {first_row, end_row};
  _Alignas(CACHE_LINE) _Atomic uint32_t states[ROUND_TASKS] = {0};
#pragma omp parallel if (count > 1 || calls->tasks(calls->arguments, rows) > 1)
  {
    uint32_t base = 0;
    for (const call *call = calls; call < calls + count; call++) {
      int64_t tasks = call->tasks(call->arguments, rows);
      for (int64_t first = 0; first < tasks; first += ROUND_TASKS, base += DONE)
        join_round(call, rows, first, least(ROUND_TASKS, tasks - first), states, base);
      if (progress && !omp_get_thread_num()) ++*progress;
    }
  }
}
