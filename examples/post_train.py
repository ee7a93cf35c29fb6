"""Trains SmolLM2-135M with TRL's SFT, DPO or GRPO trainer. Nothing in it mentions memstow.

memstow run --budget auto examples/post_train.py {sft,dpo,grpo} [--steps 3]
"""

import argparse
import hashlib
import random
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

MODEL = "HuggingFaceTB/SmolLM2-135M"
SENTENCES = (
    "The train left the station {} minutes late. ",
    "Add {} grams of flour to the warm pan. ",
    "The river rose by {} centimetres overnight. ",
)


def text(sentences: int) -> str:
    return "".join(random.choice(SENTENCES).format(random.randrange(99)) for _ in range(sentences))


def table(size: int, **sentences: int) -> Any:
    rows = [{key: text(size * count) for key, count in sentences.items()} for _ in range(64)]
    return datasets.Dataset.from_list(rows)


def sft(model: str, size: int, **settings: Any) -> Any:
    config = trl.SFTConfig(per_device_train_batch_size=4, max_length=512, **settings)
    return trl.SFTTrainer(model, args=config, train_dataset=table(size, text=6))


def dpo(model: str, size: int, **settings: Any) -> Any:
    config = trl.DPOConfig(per_device_train_batch_size=2, max_length=512, **settings)
    pairs = table(size, prompt=2, chosen=3, rejected=3)
    return trl.DPOTrainer(model, args=config, train_dataset=pairs)


def grpo(model: str, size: int, **settings: Any) -> Any:
    def variety(completions: list[str], **_: Any) -> list[float]:
        return [float(len(set(each))) for each in completions]

    config = trl.GRPOConfig(
        per_device_train_batch_size=8, max_completion_length=6 * size, **settings
    )
    return trl.GRPOTrainer(model, variety, args=config, train_dataset=table(size, prompt=2))


def main() -> None:
    trainers = {"sft": sft, "dpo": dpo, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=list(trainers))
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="use a tenth of the tokens")
    options = parser.parse_args()
    transformers.set_seed(0)
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainers[options.trainer](
            options.model,
            1 if options.short else 10,
            output_dir=folder,
            max_steps=options.steps,
            use_cpu=not torch.accelerator.is_available(),
            save_strategy="no",
            disable_tqdm=True,
        )
        start = time.perf_counter()
        loss = trainer.train().training_loss
        seconds = time.perf_counter() - start
    digest = hashlib.sha256()
    for parameter in trainer.model.parameters():
        digest.update(parameter.detach().cpu().numpy())
    print(f"result {digest.hexdigest()} loss {loss!r} seconds {seconds:.2f}")


if __name__ == "__main__":
    main()
