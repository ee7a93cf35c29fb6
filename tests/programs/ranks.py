"""One rank of a gloo job. It trains in each way named, and prints a digest of the weights."""

import hashlib
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(wrapper, way, rank):
    torch.manual_seed(0)
    layers = (
        nn.Conv1d(8, 8, 3, padding=1),
        nn.Linear(256, 1024),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(1024, 256),
    )
    model = forward = nn.Sequential(*layers)
    if way != "plain":
        import memstow
    if way == "tuned":
        memstow.tune_convs(model)
    if wrapper == "DDP":
        forward = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    else:
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        for part in (layers[1], layers[4], model):
            fully_shard(part, mesh=mesh)
    if way == "backend":
        forward = torch.compile(forward, backend="memstow")
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)

    def step(number):
        forward(torch.randn(16, 8, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        # Rank 1 joins this only after the step, so rank 0's is pending when its step ends. Nothing
        # but the collective holds on to what is sent.
        received = [torch.empty(2**16) for _ in range(2)]

        def gather():
            sent = torch.full((2**16,), number + rank / 2)
            return distributed.all_gather(received, sent, late, async_op=True)

        return received, gather() if rank == 0 else gather

    step = memstow.static(step) if way == "static" else step
    waiting = []
    for number in range(5):
        waiting.append(step(number))
    for number, (received, work) in enumerate(waiting):
        (work if rank == 0 else work()).wait()
        assert [each.unique().tolist() for each in received] == [[number], [number + 0.5]]
    assert way != "static" or step.stats().hit_rate > 0.5, step.stats()
    weights = [each.full_tensor() if wrapper == "FSDP" else each for each in model.parameters()]
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in weights)).hexdigest()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo")
    late = distributed.new_group()
    for way in sys.argv[1:]:
        for wrapper in ("DDP", "FSDP") if way in ("plain", "static") else ("DDP",):
            os.write(1, f"{wrapper} {way} {train(wrapper, way, distributed.get_rank())}\n".encode())
    distributed.destroy_process_group()
