"""Outputs, gradients and trained weights have the same bits with and without memstow."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import memstow
from processes import TRANSFORMERS, call_in_new_process


def models():
    import torch
    import transformers
    from torch import nn

    def resnet():
        config = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[32, 64, 128, 256])
        model = transformers.ResNetModel(config)
        return model, lambda size, dtype: model(torch.randn(2, 3, 32, size).to(dtype))[0]

    def bert():
        config = transformers.BertConfig(
            vocab_size=500, hidden_size=96, num_hidden_layers=2, intermediate_size=192
        )
        model = transformers.BertModel(config)
        return model, lambda size, dtype: model(torch.randint(500, (2, size)))[0]

    def lstm():
        # Large enough for oneDNN's half-written workspace to be a lazy block.
        model = nn.LSTM(200, 200, 2)
        return model, lambda size, dtype: model(
            torch.randn(size, 32 if dtype == torch.float32 else 2, 200).to(dtype)
        )[0]

    return resnet, bert, lstm


def print_digests(hooked, threads):
    import torch

    if hooked:
        memstow.install(idle_seconds=0.01)
    torch.set_num_threads(threads)

    def digest(*tensors):
        parts = (t.detach().contiguous().view(torch.uint8).numpy().tobytes() for t in tensors)
        return hashlib.sha256(b"".join(parts)).hexdigest()

    for make in models():
        for dtype in (torch.float32, torch.bfloat16):
            torch.manual_seed(0)
            model, forward = make()
            optimizer = torch.optim.AdamW(model.to(dtype).parameters())
            for size in (40, 64, 33, 64):
                output = forward(size, dtype)
                assert output.isfinite().all()
                (output.float() * torch.randn(output.shape)).mean().backward()
                gradients = [p.grad for p in model.parameters() if p.grad is not None]
                optimizer.step()
                print(make.__name__, dtype, digest(output, *gradients, *model.parameters()))
                optimizer.zero_grad()

    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    inputs = [torch.randn(4, length, 64, requires_grad=True) for length in range(10, 200, 9)]

    def input_gradient(batch):
        output = layer(batch)
        return digest(output, *torch.autograd.grad(output.sin().sum(), batch))

    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(threads,)) as pool:
        print(*pool.map(input_gradient, inputs), sep="\n")
    assert (memstow.stats().allocations > 1000) == hooked


@pytest.mark.parametrize("threads", [1, 2])
def test_training_is_bit_identical(threads):
    stock, ours = (
        call_in_new_process(print_digests, hooked, threads, preload=TRANSFORMERS).splitlines()
        for hooked in (False, True)
    )
    assert len(set(stock)) == 24 + 22
    assert ours == stock
