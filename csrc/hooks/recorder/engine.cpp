// Autograd asks its default engine for the hooks of each tensor that it saves. Answering there
// needs no Python, and leaves the program's own stack of hooks alone, which torch.func insists on.
#include <torch/csrc/autograd/engine.h>

#include "hooks/recorder/slot.h"

namespace memstow::recorder {
namespace {

namespace autograd = torch::autograd;

class EngineWithSlots final : public autograd::Engine {
 public:
  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    return real_.execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
  }

  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real_.make_anomaly_metadata();
  }

  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    auto program_s_own = real_.get_default_saved_variable_hooks();
    return program_s_own ? std::move(program_s_own) : Slot::make_if_recording();
  }

 private:
  autograd::Engine& real_ = autograd::Engine::get_default_engine();
};

}  // namespace

bool is_newest_result(const at::Tensor& tensor) {
  return tensor.grad_fn() && tensor.grad_fn()->sequence_nr() + 1 == at::sequence_number::peek();
}

void install_slots() {
  static auto* const engine = new EngineWithSlots;
  autograd::set_default_engine_stub([]() -> autograd::Engine& { return *engine; });
}

}  // namespace memstow::recorder
