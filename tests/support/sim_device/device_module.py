"""`torch.sim`: what PyTorch and its libraries expect of a module like `torch.cuda`."""

import types

import torch


def _index(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return torch.accelerator.current_device_index() if index is None else index


class DeviceModule(types.ModuleType):
    Stream, Event = torch.Stream, torch.Event
    current_device = staticmethod(torch.accelerator.current_device_index)
    set_device = staticmethod(torch.accelerator.set_device_index)
    current_stream = staticmethod(torch.accelerator.current_stream)
    synchronize = staticmethod(torch.accelerator.synchronize)
    empty_cache = staticmethod(torch.accelerator.empty_cache)

    def __init__(self, default_generator):
        super().__init__("torch.sim")
        self.default_generators = tuple(map(default_generator, range(self.device_count())))

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 2

    def device(self, device):
        return torch.accelerator.device_index(_index(device))

    memory_fraction = 1.0

    def get_per_process_memory_fraction(self, device=None):
        return self.memory_fraction

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in self.default_generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[_index(device)].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[_index(device)].set_state(state)
