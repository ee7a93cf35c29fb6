#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "alloc/heap/heap.h"
#include "step/follower.h"
#include "step/origins.h"

namespace memstow::step {

// Stands before a heap. While a step runs, it records the large blocks of that step's thread and
// offers each its planned place in the heap's arena. One step has the arena at a time.
class Stepper final : private ForkAware {
 public:
  explicit Stepper(Heap& heap) : heap_(heap) { watch_forks(*this); }
  ~Stepper() { stop_watching_forks(*this); }

  // Calls nest. The caller keeps these two, and any other use of the same Step, from overlapping.
  void enter(const std::shared_ptr<Step>& step, OriginReader read_origin = nullptr);
  void leave(bool has_succeeded);

  // A delegate is a thread that works for whichever step is running, as autograd's does.
  void* allocate(Request request, bool is_delegate = false) {
    return would_record(request, is_delegate) ? allocate_recorded(request)
                                              : heap_.allocate(request);
  }

  bool deallocate(void* block) noexcept {
    // First, or the owner could be given the same address before this one is struck off.
    forget(block);
    return heap_.deallocate(block);
  }

  // Ends the block's life in the recording, if it has one.
  void forget(void* block) noexcept {
    if (owner_ != std::thread::id() && !heap_.is_small(block)) note_free(block);
  }

  // The program is about to do what the running step will not do again, such as timing kernels. The
  // rest of the call runs on the heap alone.
  void interrupt();

  // For a request that goes to another allocator, so that the step can say why it has no plan.
  void note_bypass(Request request) {
    if (would_record(request, false)) call_.was_bypassed = true;
  }

  std::string origin(std::uint32_t number);

 private:
  struct Live {
    std::uint32_t index;
    bool is_planned;
  };
  // What is known of the call that has the arena.
  struct Call {
    std::shared_ptr<Step> step;
    OriginReader read_origin = nullptr;
    Follower follower;
    std::size_t base = 0;
    Clock::time_point start;
    int depth = 0;
    std::optional<State> abandoned_as;
    bool was_bypassed = false;
    Outcome outcome;
    std::unordered_map<void*, Live> live;
  };

  bool would_record(Request request, bool is_delegate) const {
    if (request.bytes < kLeastRecordedBytes || request.alignment > heap_.alignment()) return false;
    return is_delegate ? owner_ != std::thread::id() : owner_ == std::this_thread::get_id();
  }
  void* allocate_recorded(Request request);
  std::optional<Follower::Advice> advise(std::size_t bytes);
  void record(void* block, std::size_t bytes, bool is_planned, std::uint32_t origin) noexcept;
  void note_free(void* block) noexcept;

  void before_fork() noexcept override { turn_mutex_.lock(), mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(), turn_mutex_.unlock(); }
  void after_fork_in_child() noexcept override;

  Heap& heap_;
  std::atomic<std::thread::id> owner_;
  std::mutex
      turn_mutex_;    // one recorded allocation at a time, and none while a call begins or ends
  std::mutex mutex_;  // never held while calling the heap
  Call call_;
  Origins origins_;
};

}  // namespace memstow::step
