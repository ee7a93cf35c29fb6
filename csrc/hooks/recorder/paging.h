#pragma once

#include "hooks/hook_api.h"
#include "hooks/recorder/op_facts.h"

namespace memstow::recorder {
class Recorder;
}

// Tells main memory's pager of PyTorch's storages and ops.
namespace memstow::recorder::paging {

inline const MemstowPagerApi* pager = nullptr;

inline bool is_on() { return pager->offer().is_on; }
MemstowSpan span_of(const at::Tensor& tensor, bool is_written);
bool may_be_mapped(const c10::StorageImpl& storage);
bool has_offloaded_bytes(const c10::StorageImpl& storage);
// Hands the pager a storage that the heap did not make. Returns whether it has taken it.
bool adopt(c10::StorageImpl& storage);

// Fetches an op's operands, and keeps them resident for as long as it lives.
class Operands {
 public:
  Operands(bool is_paged, Recorder& recorder, const OpFacts& facts,
           c10::ArrayRef<c10::IValue> arguments);

 private:
  struct EndOp {
    void operator()(const MemstowPagerApi* api) const { api->end_op(); }
  };
  std::unique_ptr<const MemstowPagerApi, EndOp> running_;
};

}  // namespace memstow::recorder::paging
