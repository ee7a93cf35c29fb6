#include "hooks/recorder/paging.h"

#include <c10/core/CPUAllocator.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder::paging {
namespace {

// Looking for a storage's mapping takes about a millisecond. Those that find none may take this
// share of the time.
constexpr double kShareForMisses = 0.005;
std::atomic<double> next_look = 0;

// Takes the place of a mapped storage's context, so that the pager hears of its end.
struct Mapped {
  ~Mapped() { pager->forget(data); }
  static void destroy(void* mapped) { delete static_cast<Mapped*>(mapped); }

  void* data;
  std::unique_ptr<void, c10::DeleterFnPtr> context;
};

void adopt_if_mapped(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  const double start = seconds_now();
  if (storage.resizable() || data.get_deleter() == &Mapped::destroy || start < next_look) return;
  if (!adopt(storage)) next_look = start + (seconds_now() - start) / kShareForMisses;
}

}  // namespace

MemstowSpan span_of(const at::Tensor& tensor, bool is_written) {
  std::size_t last = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const auto* const data = static_cast<const char*>(storage_of(tensor)->data());
  return {data + tensor.storage_offset() * tensor.itemsize(), (last + 1) * tensor.itemsize(),
          is_written};
}

bool may_be_mapped(const c10::StorageImpl& storage) {
  // Without a context, nothing says how long the mapping lasts.
  const c10::DataPtr& data = storage.data_ptr();
  return !storage.resizable() && data.get_context() && data.get_context() != data.get();
}

bool has_offloaded_bytes(const c10::StorageImpl& storage) {
  return storage.nbytes() >= pager->least_block_bytes &&
         pager->offloaded_bytes(storage.data(), storage.nbytes());
}

bool adopt(c10::StorageImpl& storage) {
  if (!storage.device().is_cpu()) return false;
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  const c10::DeleterFnPtr of_malloc = c10::GetDefaultCPUAllocator()->raw_deleter();
  if (data.get_deleter() == of_malloc) {
    // The hook's deleter tells the pager, and then passes the block on to malloc.
    return data.compare_exchange_deleter(of_malloc, c10::GetCPUAllocator()->raw_deleter()) &&
           pager->adopt(data.get(), storage.nbytes(), /*is_mapped=*/false);
  }
  if (!may_be_mapped(storage) || !pager->adopt(data.get(), storage.nbytes(), /*is_mapped=*/true)) {
    return false;
  }
  auto* const mapped = new Mapped{data.get(), data.move_context()};
  data = c10::DataPtr(mapped->data, mapped, &Mapped::destroy, data.device());
  return true;
}

Operands::Operands(bool is_paged, Recorder& recorder, const OpFacts& facts,
                   c10::ArrayRef<c10::IValue> arguments) {
  if (!is_paged) return;
  c10::SmallVector<MemstowSpan, 8> spans;
  c10::SmallVector<c10::StorageImpl*, 8> storages;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position position) {
    if (!is_plain(tensor) || !tensor.is_cpu() || !tensor.numel()) return;
    c10::StorageImpl* const storage = storage_of(tensor);
    if (storage->nbytes() < pager->least_block_bytes || !storage->data()) return;
    if (facts.skims_first && position.index == 0) return;
    const bool is_written = facts.is_known && facts.access[position.index] != OpFacts::kRead;
    spans.push_back(span_of(tensor, is_written));
    storages.push_back(storage);
  });
  const MemstowNeed need = pager->begin_op(spans.data(), spans.size());
  running_.reset(pager);
  for (c10::StorageImpl* const storage : storages) {
    if (need.has_unknown) adopt_if_mapped(*storage);
  }
  if (spans.empty() || !(need.must_fetch || need.has_unknown)) return;
  if (need.missing_bytes) recorder.make_room(need.missing_bytes);
  const bool is_read = pager->fetch(spans.data(), spans.size());
  recorder.forget_credit();
  TORCH_CHECK(is_read, "memstow could not read an offloaded tensor from its file");
}

}  // namespace memstow::recorder::paging
