#pragma once

namespace memstow::recorder {

// Whether the C++ that has called the recorder, at once or through PyTorch's, is someone else's.
bool is_called_by_extension();

}  // namespace memstow::recorder
