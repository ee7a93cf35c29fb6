#include "alloc/fork_aware.h"

#include <pthread.h>

#include <mutex>
#include <ranges>
#include <vector>

namespace memstow {
namespace {

std::mutex watchers_mutex;
// Never destroyed: a thread may fork while the process exits.
std::vector<ForkAware*>& watchers = *new std::vector<ForkAware*>;

void before_fork() {
  watchers_mutex.lock();
  // Newest first, because a newer object may hold its own lock while it calls an older one.
  for (ForkAware* watcher : watchers | std::views::reverse) watcher->before_fork();
}

void after_fork_in_parent() {
  for (ForkAware* watcher : watchers) watcher->after_fork_in_parent();
  watchers_mutex.unlock();
}

void after_fork_in_child() {
  for (ForkAware* watcher : watchers) watcher->after_fork_in_child();
  watchers_mutex.unlock();
}

}  // namespace

void watch_forks(ForkAware& object) {
  static const int error = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  if (error != 0) throw std::bad_alloc();
  const std::lock_guard lock(watchers_mutex);
  watchers.push_back(&object);
}

void stop_watching_forks(ForkAware& object) {
  const std::lock_guard lock(watchers_mutex);
  std::erase(watchers, &object);
}

}  // namespace memstow
