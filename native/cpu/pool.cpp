// GNU OpenMP keeps a pool for each thread that leads a team. It has two faults, which this file works around:
//
// - After fork(), a pool's threads are gone, and its next team waits for them for ever. So the pool is ended before a
//   fork. If it is too late for that, the thread that came through the fork lets a new one lead its teams.
// - It ends the process if it cannot create a thread. So a pool grows only by threads that could be created just now.
#include "cpu/pool.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

namespace matmill::cpu {
namespace {

// Linux keeps a flag from fork() until the process calls exec.
bool began_by_fork() {
  constexpr unsigned FORKED_WITHOUT_EXEC = 0x40;
  char line[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* after_name = std::strrchr(line, ')');
  unsigned flags = 0;
  return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         flags & FORKED_WITHOUT_EXEC;
}

// A thread that runs one job at a time for another, until the process ends.
class Leader {
 public:
  bool start() {
    if (started) return true;
    for (sem_t* each : {&given, &done}) sem_init(each, 0, 0);
    pthread_t thread;
    return started = pthread_create(&thread, nullptr, serve, this) == 0;
  }

  void run(const std::function<void()>& next) {
    job = &next;
    sem_post(&given);
    wait_for(done);
  }

 private:
  bool started = false;
  sem_t given, done;
  const std::function<void()>* job;

  static void wait_for(sem_t& semaphore) {
    while (sem_wait(&semaphore)) continue;  // after a signal
  }

  static void* serve(void* self) {
    for (Leader& leader = *static_cast<Leader*>(self);; sem_post(&leader.done)) {
      wait_for(leader.given);
      (*leader.job)();
    }
  }
};

// What is known of the calling thread's pool.
struct Pool {
  bool may_be_dead;          // nothing in OpenMP tells a pool that has lost its threads from one that has not started
  int size = 1, wanted = 1;  // of the last team
};

const bool loaded_after_fork = began_by_fork();
thread_local Pool pool = {loaded_after_fork && syscall(SYS_gettid) == getpid()};
thread_local bool pool_ended;
Leader leader;  // only the thread that came through a fork can need one
std::mutex growing;

void before_fork() {
#ifdef _OPENMP
  pool_ended = !pool.may_be_dead && omp_pause_resource_all(omp_pause_soft) == 0;  // it fails in a parallel region
#endif
  if (pool_ended) pool = {false};
}

void in_child() {
  pool = {!pool_ended};
  leader = {};
  new (&growing) std::mutex;  // a thread of the parent may have held it
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, nullptr, in_child);

// Whether `count` more threads can exist at once. They allocate nothing, as malloc would keep an arena for each.
bool can_start(int count) {
  struct Trial {
    std::mutex* gate;
    pthread_t thread;
    long id;
  };
  const auto wait_at_gate = [](void* argument) -> void* {
    Trial& trial = *static_cast<Trial*>(argument);
    const std::lock_guard passing(*trial.gate);
    trial.id = syscall(SYS_gettid);
    return nullptr;
  };
  std::mutex gate;
  std::vector<Trial> trials(count, {&gate, {}, 0});
  int started = 0;
  gate.lock();
  while (started < count && !pthread_create(&trials[started].thread, nullptr, wait_at_gate, &trials[started]))
    ++started;
  gate.unlock();
  for (int i = 0; i < started; ++i) {
    pthread_join(trials[i].thread, nullptr);
    while (syscall(SYS_tgkill, getpid(), trials[i].id, 0) == 0) usleep(1);  // a limit counts it a little longer
  }
  return started == count;
}

void run_team(int size, int count, const std::function<void(int)>& work) {
  const auto region = [&] {
#pragma omp parallel for num_threads(size) schedule(static)
    for (int index = 0; index < count; ++index) work(index);
  };
  pool.may_be_dead&& size > 1 ? leader.run(std::cref(region)) : region();
}

void resize(int wanted) {
  const std::lock_guard alone(growing);
  int size = pool.may_be_dead && !leader.start() ? 1 : wanted;
  while (size > pool.size && !can_start(size - pool.size)) size = (size + pool.size) / 2;
  if (size > pool.size) run_team(size, 0, {});
  pool.size = size;
  pool.wanted = size > 1 ? wanted : 1;  // with no thread at all, trying again in the next call costs little
}

}  // namespace

void run_in_pool(int size, int count, const std::function<void(int)>& work) {
  if (size != pool.wanted) resize(size);
  run_team(pool.size, count, work);
}

bool hands_over() { return pool.may_be_dead; }

}  // namespace matmill::cpu
