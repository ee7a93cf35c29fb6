#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>

namespace memstow::recorder {

struct Job;
class Recorder;
class TensorStorage;

// Holds one tensor that autograd has saved, and brings its bytes back when autograd asks for it.
class Slot final : public torch::autograd::SavedVariableHooks {
 public:
  // Null unless this thread is recording.
  static std::unique_ptr<torch::autograd::SavedVariableHooks> make_if_recording();
  ~Slot() override;

  void call_pack_hook(const at::Tensor& tensor) override;
  at::Tensor call_unpack_hook() override;
  // Compiled autograd then unpacks the tensor itself.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    return std::nullopt;
  }

  // For a snapshot whose storage is about to change. It needs the recorder's lock.
  void take_own_copy();
  // Call this before a tensor gets another storage, as by `tensor.data = other`. Autograd holds an
  // op's input itself, and so would see the new storage.
  static void before_set_data(const at::Tensor& tensor);

 private:
  void save(Recorder& recorder, const at::Tensor& tensor);
  void let_go();

  at::Tensor tensor_;
  // The tensor that was saved, if it is an op's input.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> input_;
  std::uint32_t version_ = 0;
  bool is_snapshot_ = false;
  // These are null if the tape does not follow the tensor's storage.
  std::shared_ptr<Job> job_;
  std::shared_ptr<TensorStorage> storage_;
  std::uint64_t stamp_ = 0;
};

// Whether the node that autograd made last is the one that made this tensor.
bool is_newest_result(const at::Tensor& tensor);

// Makes autograd use slots wherever the program has no saved-tensor hooks of its own.
void install_slots();

}  // namespace memstow::recorder
