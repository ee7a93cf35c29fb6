"""A plain training script. It prints its weights' size, its RSS, a step's time and a digest."""

import json
import resource
import time
import zlib

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def peak_rss_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    torch.manual_seed(0)
    start_bytes = peak_rss_bytes()
    model = GPT2LMHeadModel(GPT2Config(vocab_size=4096, n_embd=512, n_layer=12, n_head=8))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for ids in torch.randint(4096, (3, 1, 512)):
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds, rss_bytes, digest = time.perf_counter() - start, peak_rss_bytes() - start_bytes, 0
    for weight in model.parameters():
        digest = zlib.crc32(weight.detach().numpy(), digest)
    print(json.dumps([sum(each.nbytes for each in model.parameters()), rss_bytes, seconds, digest]))


if __name__ == "__main__":
    main()
