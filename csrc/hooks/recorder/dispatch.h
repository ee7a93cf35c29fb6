#pragma once

namespace memstow::recorder {

// Sends every op of a thread that has the recorder's key through the recorder.
void install_dispatch();

}  // namespace memstow::recorder
