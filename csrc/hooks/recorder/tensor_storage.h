#pragma once

#include <ATen/core/Tensor.h>

#include "hooks/recorder/tensors.h"
#include "tape/tape.h"

// From torch 2.13, a storage can call a function before anyone gets a pointer to write through.
#if __has_include(<c10/core/StorageMaterializer.h>) && !defined(MEMSTOW_NO_WRITE_BARRIER)
#define MEMSTOW_WRITE_BARRIER 1
#else
#define MEMSTOW_WRITE_BARRIER 0
#endif

namespace memstow::recorder {

class Recorder;
class Slot;

// The barrier calls Recorder::at_barrier() once, and is then off. Setting it may fail.
bool set_write_barrier(c10::StorageImpl& storage);
bool has_write_barrier(const c10::StorageImpl& storage);
void clear_write_barrier(c10::StorageImpl& storage);
bool has_python_object(const c10::StorageImpl& storage);

// One of PyTorch's storages, as the tape sees it. Dropping frees its bytes and keeps the storage
// itself, so the tensors in autograd's slots need no change. The recorder's lock guards it.
class TensorStorage final : public tape::Storage,
                            public std::enable_shared_from_this<TensorStorage> {
 public:
  TensorStorage(Recorder& recorder, const c10::Storage& storage)
      : recorder_(recorder), weak_(storage.getWeakStorageImpl()) {}

  bool is_alive() const override { return !weak_.expired(); }
  bool is_shared() const override { return other_holders() > 0; }
  bool is_offloaded() const override;
  void set_held(bool is_now_held) override;
  void drop() override;
  std::shared_ptr<tape::Storage> copy() override;
  void leave() override;

  c10::StorageImpl* impl() const { return weak_._unsafe_get_target(); }
  // Null if it has died.
  c10::Storage lock() const { return c10::Storage(weak_.lock()); }
  // The references that are neither the slots' nor the tape's. `is_in_use` says that the caller has
  // one.
  std::ptrdiff_t other_holders(bool is_in_use = false) const;
  // Turns on the write barrier, which turns itself off each time.
  void watch();
  void unwatch();

  Checksum checksum;
  // How many of the running ops have it as an operand. Their schemas say what they write.
  int running_ops = 0;
  // Whether the program made it before recording began, so that pointers to it may be about.
  bool is_older = false;
  // The slots that hold it, and those of them that must keep its present values.
  std::vector<Slot*> slots, snapshots;

 private:
  Recorder& recorder_;
  const c10::weak_intrusive_ptr<c10::StorageImpl> weak_;
  c10::Storage strong_;
  bool has_barrier_ = false;
};

}  // namespace memstow::recorder
