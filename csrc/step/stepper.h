#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "alloc/heap/heap.h"
#include "step/origins.h"
#include "step/plan_matcher.h"

namespace memstow::step {

// Applies step plans to a heap. While a step runs, it records the large blocks of that step's
// thread, and puts each at its planned offset in the heap's arena. One step has the arena at a
// time.
class Stepper final : private ForkAware {
 public:
  explicit Stepper(Heap& heap) : heap_(heap) { watch_forks(*this); }
  ~Stepper() { stop_watching_forks(*this); }

  // These begin and end a call of a step, and may nest. The caller must serialize them with each
  // other and with any other use of the same Step.
  void enter(const std::shared_ptr<Step>& step, OriginReader read_origin = nullptr);
  void leave(bool has_succeeded);

  // A step worker is a thread, such as autograd's, whose blocks belong to whichever step is
  // running.
  void* allocate(Request request, bool is_step_worker = false) {
    return would_record(request, is_step_worker) ? allocate_recorded(request)
                                                 : heap_.allocate(request);
  }

  bool deallocate(void* block) noexcept {
    // Forget the block first, or the step could be given its address again while it is still
    // recorded.
    forget(block);
    return heap_.deallocate(block);
  }

  // Ends the block's life in the recording, if it has one.
  void forget(void* block) noexcept {
    if (owner_ != std::thread::id() && !heap_.is_small(block)) note_free(block);
  }

  // Runs the rest of the current call without a plan or a recording. Call it before work that the
  // step will not repeat, such as timing kernels.
  void interrupt();

  // Notes that a request went to another allocator, so that the step can say why it has no plan.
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
    PlanMatcher matcher;
    Clock::time_point start;
    int depth = 0;
    std::optional<State> abandoned_as;
    bool was_bypassed = false;
    Outcome outcome;
    std::unordered_map<void*, Live> live;
  };

  bool would_record(Request request, bool is_step_worker) const {
    if (request.bytes < kMinRecordedBytes || request.alignment > heap_.alignment()) return false;
    return is_step_worker ? owner_ != std::thread::id() : owner_ == std::this_thread::get_id();
  }
  void* allocate_recorded(Request request);
  std::optional<PlanMatcher::Match> find_match(std::size_t bytes, Lane lane) noexcept;
  void record(void* block, std::size_t bytes, Lane lane, bool is_planned,
              std::uint32_t origin) noexcept;
  void note_free(void* block) noexcept;

  void before_fork() noexcept override { allocation_mutex_.lock(), mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(), allocation_mutex_.unlock(); }
  void after_fork_in_child() noexcept override;

  Heap& heap_;
  std::atomic<std::thread::id> owner_;
  // Serializes recorded allocations, and excludes them while a call begins or ends.
  std::mutex allocation_mutex_;
  std::mutex mutex_;  // never held while calling the heap
  Call call_;
  Origins origins_;
};

}  // namespace memstow::step
