#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>
#include <unordered_map>

#include "hooks/op_log.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {

// Writes down one thread's ops on the CPU, for the report's forecast. It holds no storage and gives
// autograd no hook, so the program's memory and results are those of a plain run.
//
// There is one, and it is never destroyed. Only the thread that started it may call it.
class OpLogger {
 public:
  static OpLogger& start(Recorder::ReadLiveBytes read, void* allocator);
  // Null on other threads, and once it has stopped.
  static OpLogger* of_thread();
  // The gate, which any thread may call. It finds the ops' scratch.
  static void* allocate(std::size_t bytes, void* (*allocate)(std::size_t));

  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);
  void mark(MemstowEventKind kind);
  void stop();
  // Any thread may call this, and may read the events once it is false.
  bool is_on() const { return is_on_; }
  const std::vector<MemstowEvent>& events() const { return events_; }

 private:
  struct Known {
    // The weak reference keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> weak;
    std::uint32_t number;
    std::size_t bytes;
    bool is_mapped;
  };
  using Table = std::unordered_map<c10::StorageImpl*, Known>;

  OpLogger(Recorder::ReadLiveBytes read, void* allocator) : read_(read), allocator_(allocator) {}
  std::uint32_t number_of(const at::Tensor& tensor, MemstowEventKind if_new);
  Table::iterator bury(Table::iterator dead);
  void find_deaths(bool among_all);
  std::int64_t unknown_bytes() const;

  const Recorder::ReadLiveBytes read_;
  void* const allocator_;
  std::atomic<bool> is_on_ = true;
  std::atomic<std::size_t> peak_bytes_ = 0;
  std::vector<MemstowEvent> events_;
  Table known_;
  // Most storages die soon after a use, so these are looked at before each op.
  std::array<c10::StorageImpl*, 32> recent_{};
  std::size_t uses_ = 0, known_bytes_ = 0;
  std::int64_t last_unknown_bytes_ = 0;
  std::uint32_t storage_count_ = 0;
  // It moves on by the logger's own time, which is no part of the program's.
  double start_ = seconds_now();
};

}  // namespace memstow::recorder
