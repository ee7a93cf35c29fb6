#pragma once

#include <c10/core/TensorImpl.h>

namespace memstow::recorder {

// A deferred tensor has no bytes until something reads it. Its views are deferred too.
void mark_deferred(c10::TensorImpl& tensor);
bool is_deferred(const c10::TensorImpl& tensor);

// Turns a deferred tensor into an ordinary one over this storage. It keeps its place in autograd's
// graph, its hooks and its version.
void make_ordinary(c10::TensorImpl& tensor, c10::Storage storage);

}  // namespace memstow::recorder
