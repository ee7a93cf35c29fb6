"""One rank of a gloo job. It trains under DDP and FSDP2, and prints its digests and peaks."""

import gc
import hashlib
import json
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import memstow
from memstow.torch._events import events
from memstow.torch._fit.fitter import Fitter
from training import stack


def dropped_bytes():
    (job,) = events().listener(Fitter).registry.adopting.jobs.values()
    return job.panel.dropped_bytes


def train(wrapper, rank):
    torch.manual_seed(0)
    model = forward = stack(depth=12)
    if wrapper == "DDP":
        forward = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)
    else:
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    memstow.reset_peak()
    for _ in range(4):
        # The ranks' batches differ in size, so they choose differently what to recompute.
        forward(torch.randn(1536 if rank else 512, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = memstow.stats().peak_live_bytes
    tensors = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
    whole = (each.full_tensor() if wrapper == "FSDP2" else each for each in tensors)
    digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in whole))
    jobs = memstow.explain().jobs
    return {
        "digest": digest.hexdigest(),
        "peak": peak,
        "evicted": jobs and dropped_bytes() + jobs[-1].bytes_written,
    }


memstow.install()
distributed.init_process_group("gloo")
for wrapper in ("DDP", "FSDP2"):
    result = train(wrapper, distributed.get_rank())
    os.write(1, f"{json.dumps([f'{wrapper} {distributed.get_rank()}', result])}\n".encode())
    gc.collect()
distributed.destroy_process_group()
