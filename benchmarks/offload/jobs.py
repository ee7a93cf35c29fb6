"""Ordinary programs that know nothing of memstow. Each prints its times and a digest as JSON.

    python benchmarks/offload/jobs.py JOB [checkpointing|accelerate]

They run in a folder where the job `save` has put the models, whose weights are random.
"""

import itertools
import json
import sys
import time
import zlib
from collections.abc import Iterable
from statistics import median
from typing import Any

import torch
import transformers

Result = tuple[Iterable[torch.Tensor], dict[str, float]]

VOCABULARY = 49152
SHAPES = {"135M": (576, 1536, 30, 9, 3), "360M": (960, 2560, 32, 15, 5)}
NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
STEPS, TOKENS = 3, 16
# What accelerate may keep in memory. With more, it is killed in the smaller container.
ACCELERATE_MEMORY = "400MiB"


def smollm2(size: str) -> Any:
    shape = dict(zip(NAMES.split(), SHAPES[size], strict=True))
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **shape)
    return transformers.LlamaForCausalLM(config)


def load(folder: str, way: str) -> Any:
    options: dict[str, Any] = {}
    if way == "accelerate":
        options = {"device_map": "auto", "max_memory": {"cpu": ACCELERATE_MEMORY}}
        options["offload_folder"] = "offloaded"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    if way == "checkpointing":
        model.gradient_checkpointing_enable()
    return model


def save(_: str) -> Result:
    smollm2("135M").save_pretrained("135M")
    model = smollm2("360M")
    model.save_pretrained("360M")
    model.bfloat16().save_pretrained("360M-bfloat16")
    return [], {}


def trainer(way: str) -> Result:
    model = load("135M", way)
    rows = [
        {"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (2 * STEPS, 512))
    ]
    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, settings, train_dataset=rows).train()
    return model.parameters(), {}


def train(model: Any, rows: int) -> Result:
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    for ids in torch.randint(VOCABULARY, (STEPS, rows, 512)):
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return trained, {}


def full(way: str) -> Result:
    return train(load("360M", way), rows=2)


def lora(way: str) -> Result:
    import peft

    model = load("360M", way)
    return train(peft.get_peft_model(model, peft.LoraConfig(r=8, lora_dropout=0.1)), rows=1)


def generate(way: str, folder: str = "360M") -> Result:
    model, times = load(folder, way), []
    model.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    prompt = torch.randint(VOCABULARY, (1, 512))
    times.append(time.perf_counter())
    tokens = model.generate(prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)
    prefill, *others = (end - start for start, end in itertools.pairwise(times))
    return [tokens], {"prefill": prefill, "token": median(others)}


def cast(way: str) -> Result:
    return generate(way, "360M-bfloat16")


def main(job: str, way: str = "") -> None:
    # The libraries import most of themselves on first use, which is no part of the job.
    _ = transformers.LlamaForCausalLM, transformers.Trainer, transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    start = time.perf_counter()
    tensors, seconds = globals()[job](way)
    seconds = seconds or {"whole": time.perf_counter() - start}
    digest = 0
    for tensor in tensors:
        digest = zlib.crc32(tensor.detach().numpy(), digest)
    print("result", json.dumps({"digest": digest, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
