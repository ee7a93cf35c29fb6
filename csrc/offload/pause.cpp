#include "offload/pause.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string_view>

namespace memstow::offload {
namespace {

constexpr int kSetxidSignal = 33;
constexpr std::size_t kMostThreads = 1 << 14;
// A thread can be this long in one system call, such as a large read, before a pause is given up.
constexpr auto kPatience = std::chrono::seconds(2);

using Handler = void (*)(int, siginfo_t*, void*);

// The kernel's own layout. glibc's sigaction() refuses this signal.
struct KernelAction {
  Handler handler;
  unsigned long flags;
  void* restorer;
  std::uint64_t mask;
};

// Plain numbers with the compiler's atomics, since the handler may call nothing that a sanitizer
// watches.
struct Thread {
  pid_t id;
  std::uint32_t held_in;
};
Thread threads[kMostThreads];
// Odd while a pause lasts.
std::uint32_t pause_number = 0;
std::uint32_t arrivals = 0;
Handler glibc_s_handler = nullptr;
std::array<std::atomic<pid_t>, 32> exempt_threads;

pid_t own_thread() { return static_cast<pid_t>(syscall(SYS_gettid)); }

[[gnu::no_sanitize("thread")]] void hold(int signal, siginfo_t* info, void* context) {
  if (info->si_code != SI_QUEUE) return glibc_s_handler(signal, info, context);
  const auto value = reinterpret_cast<std::uintptr_t>(info->si_value.sival_ptr);
  const auto number = static_cast<std::uint32_t>(value >> 32);
  if (number != __atomic_load_n(&pause_number, __ATOMIC_SEQ_CST)) return;
  const int saved_errno = errno;
  __atomic_store_n(&threads[value % kMostThreads].held_in, number, __ATOMIC_SEQ_CST);
  __atomic_fetch_add(&arrivals, 1, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, &arrivals, FUTEX_WAKE_PRIVATE, 1);
  while (number == __atomic_load_n(&pause_number, __ATOMIC_SEQ_CST)) {
    syscall(SYS_futex, &pause_number, FUTEX_WAIT_PRIVATE, number, nullptr);
  }
  errno = saved_errno;
}

// Puts `hold` in front of the handler that glibc installs along with the first thread.
bool install_handler() {
  KernelAction action{};
  if (syscall(SYS_rt_sigaction, kSetxidSignal, nullptr, &action, sizeof action.mask)) return false;
  if (action.handler == &hold) return true;
  if (!(action.flags & SA_SIGINFO)) return false;
  glibc_s_handler = action.handler;
  action.handler = &hold;
  action.flags |= SA_RESTART;
  // The program's own handlers must not run on a held thread either.
  action.mask = ~std::uint64_t{0};
  return !syscall(SYS_rt_sigaction, kSetxidSignal, &action, nullptr, sizeof action.mask);
}

// Returns false unless the signal was sent, or the thread has ended.
bool ask_to_hold(std::size_t index, std::uint32_t number) {
  siginfo_t info{};
  info.si_signo = kSetxidSignal;
  info.si_code = SI_QUEUE;
  info.si_value.sival_ptr = reinterpret_cast<void*>(std::uintptr_t{number} << 32 | index);
  return !syscall(SYS_rt_tgsigqueueinfo, getpid(), threads[index].id, kSetxidSignal, &info) ||
         errno == ESRCH;
}

bool has_ended(pid_t id) {
  char path[48], text[512] = {};
  std::snprintf(path, sizeof path, "/proc/self/task/%d/stat", id);
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return errno == ENOENT || errno == ESRCH;
  const bool is_gone = read(file, text, sizeof text - 1) < 0 && errno == ESRCH;
  close(file);
  const char* field = std::strrchr(text, ')');
  for (int skipped = 0; field && skipped < 7; ++skipped) field = std::strchr(field + 1, ' ');
  constexpr unsigned long kExiting = 0x4;
  return is_gone || (field && std::strtoul(field, nullptr, 10) & kExiting);
}

// A device may write to pinned pages at any time, as in RDMA or with io_uring's fixed buffers.
bool has_pinned_pages() {
  char text[2048] = {};
  const int file = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  const bool is_read = file >= 0 && read(file, text, sizeof text - 1) > 0;
  if (file >= 0) close(file);
  const char* const line = is_read ? std::strstr(text, "VmPin:") : nullptr;
  return line && std::strtoul(line + std::strlen("VmPin:"), nullptr, 10) > 0;
}

bool has_aio_ring() {
  constexpr std::string_view kName = " /[aio]";
  const int file = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (file < 0) return true;
  std::size_t matched = 0;
  char text[4096];
  for (long size; matched < kName.size() && (size = read(file, text, sizeof text)) > 0;) {
    for (long at = 0; at < size && matched < kName.size(); ++at) {
      matched = text[at] == kName[matched] ? matched + 1 : text[at] == kName[0];
    }
  }
  close(file);
  return matched == kName.size();
}

// A disk may be writing for Linux AIO, whose pages the kernel does not count as pinned.
bool uses_aio() {
  // The list of mappings is long, so a look at it holds while the machine's count stays the same.
  // One context may have taken another's place, though, so it holds only briefly.
  static unsigned long looked_at_count = 0;
  static std::chrono::steady_clock::time_point look_holds_until;
  char text[32] = {};
  const int file = open("/proc/sys/fs/aio-nr", O_RDONLY | O_CLOEXEC);
  const bool is_read = file >= 0 && read(file, text, sizeof text - 1) > 0;
  if (file >= 0) close(file);
  const unsigned long count = is_read ? std::strtoul(text, nullptr, 10) : 0;
  const auto now = std::chrono::steady_clock::now();
  if ((is_read && !count) || (count == looked_at_count && now < look_holds_until)) return false;
  look_holds_until = {};
  if (has_aio_ring()) return true;
  looked_at_count = count, look_holds_until = now + std::chrono::milliseconds(100);
  return false;
}

// Asks each thread that is not among the first `count` to hold, and adds it to them.
bool ask_new_threads(int folder, std::size_t& count, std::uint32_t number) {
  const pid_t own = own_thread();
  bool has_seen_own = false;
  alignas(dirent64) char entries[4096];
  lseek(folder, 0, SEEK_SET);
  for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) != 0;) {
    if (size < 0) return false;
    for (long at = 0; at < size;) {
      const auto& entry = *reinterpret_cast<const dirent64*>(entries + at);
      at += entry.d_reclen;
      const pid_t id = std::atoi(entry.d_name);
      has_seen_own |= id == own;
      const std::span known(threads, count);
      if (!id || id == own || std::ranges::find(known, id, &Thread::id) != known.end()) continue;
      if (std::ranges::any_of(exempt_threads, [&](auto& each) { return each == id; })) continue;
      if (count == kMostThreads) return false;
      threads[count].id = id;
      if (!ask_to_hold(count++, number)) return false;
    }
  }
  // A /proc of another namespace would have given other numbers.
  return has_seen_own;
}

bool wait_until_held(std::span<Thread> asked, std::uint32_t number) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (Thread& thread : asked) {
    for (;;) {
      const std::uint32_t seen = __atomic_load_n(&arrivals, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&thread.held_in, __ATOMIC_SEQ_CST) == number) break;
      const timespec moment{0, 1'000'000};
      if (!syscall(SYS_futex, &arrivals, FUTEX_WAIT_PRIVATE, seen, &moment)) continue;
      if (errno == ETIMEDOUT && has_ended(thread.id)) break;
      if (std::chrono::steady_clock::now() > deadline) return false;
    }
  }
  return true;
}

}  // namespace

Pause::Pause() noexcept {
  const std::uint32_t number = __atomic_add_fetch(&pause_number, 1, __ATOMIC_SEQ_CST);
  if (!install_handler()) return;
  const int folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  // A thread may start another before it is held.
  for (std::size_t count = 0, held = 0; !is_complete_; held = count) {
    if (!ask_new_threads(folder, count, number)) break;
    if (!wait_until_held({threads + held, count - held}, number)) break;
    is_complete_ = count == held;
  }
  close(folder);
  is_complete_ = is_complete_ && !has_pinned_pages() && !uses_aio();
}

Pause::~Pause() {
  __atomic_fetch_add(&pause_number, 1, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, &pause_number, FUTEX_WAKE_PRIVATE, INT_MAX);
}

Pause::Exemption::Exemption() noexcept {
  for (std::atomic<pid_t>& place : exempt_threads) {
    if (pid_t none = 0; place.compare_exchange_strong(none, own_thread())) return;
  }
}

Pause::Exemption::~Exemption() {
  for (std::atomic<pid_t>& place : exempt_threads) {
    if (place == own_thread()) place = 0;
  }
}

void Pause::forget_exemptions_after_fork() noexcept {
  for (std::atomic<pid_t>& place : exempt_threads) place = 0;
}

}  // namespace memstow::offload
