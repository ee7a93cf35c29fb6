"""Times a prefill on the simulated clock, with most of the weights offloaded.

PYTHONPATH=tests/support python -m sim_device.timing
"""

import gc

import torch
from torch import nn

import memstow
import sim_device


def _seconds(model, x):
    for _ in range(4):
        start, end = (torch.Event("sim", enable_timing=True) for _ in range(2))
        start.record()
        model(x)
        end.record()
    return start.elapsed_time(end) / 1000


@torch.no_grad()
def prefill_ratio(gpu, layers, width, arithmetic_share):
    """A warm call's time over the plain one's, with room for a quarter of the weights.

    There are so many rows that the arithmetic takes `arithmetic_share` of the time of copying all
    the weights. Two activations, which a real model's weights would dwarf, come on top.
    """
    gc.collect()
    speeds = sim_device.GPUS[gpu]
    rows = int(arithmetic_share * 2 * speeds.flops / speeds.bus_bytes)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))).to("sim")
    x, weight_bytes = torch.zeros(width, device="sim").expand(rows, width), 4 * layers * width**2
    with sim_device.clock_of(gpu):
        plain = _seconds(model, x)
        others = torch.accelerator.memory_allocated() - weight_bytes
        memstow.fit(model, budget=others + 2 * x.nbytes + weight_bytes // 4)
        fitted = _seconds(model, x)
        assert memstow.explain().jobs[-1].bytes_read >= 0.7 * weight_bytes
        memstow.unfit(model)
    return fitted / plain


if __name__ == "__main__":
    sim_device.load()
    for gpu in sim_device.GPUS:
        for share in (0.5, 1.0, 1.3, 2.0):
            print(
                f"{gpu}, arithmetic {share} of the copies: {prefill_ratio(gpu, 64, 512, share):.2f}"
            )
