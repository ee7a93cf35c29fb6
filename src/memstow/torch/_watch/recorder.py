"""Starts and ends the recording of a PyTorch program."""

import torch

from memstow.runtime._history import Run
from memstow.runtime._labels import Journal
from memstow.torch._events import events
from memstow.torch._watch import current
from memstow.torch._watch.gpu_history import GpuHistory
from memstow.torch._watch.op_log import OpLog
from memstow.torch._watch.watcher import Watcher


class Recorder:
    def __init__(self, journal: Journal, *, logs_ops: bool) -> None:
        self._gpu = GpuHistory(journal)
        self._watcher = current.watcher = Watcher(journal, self._gpu.mark)
        self._watcher.install()
        self.op_log = OpLog()
        if logs_ops:
            events().add(self.op_log)
        torch.cuda._lazy_call(self._gpu.start)  # type: ignore[no-untyped-call]

    def finish(self, name: str, *, ran_out: bool) -> Run | None:
        """The run on the GPU, if the program used one."""
        self._watcher.finish()
        gpus = range(torch.cuda.device_count() if self._gpu.is_recording else 0)
        if not any(map(torch.cuda.max_memory_allocated, gpus)):
            return None
        return self._gpu.finish(name, ran_out=ran_out)
