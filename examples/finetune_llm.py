"""Fine-tunes SmolLM2-135M with Hugging Face's Trainer. Nothing in it mentions memstow.

memstow run --budget auto examples/finetune_llm.py [--lora] [--checkpointing] [--steps 3]
"""

import argparse
import hashlib
import random
import tempfile
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 512
SENTENCES = (
    "The train left the station {} minutes late. ",
    "Add {} grams of flour to the warm pan. ",
    "The river rose by {} centimetres overnight. ",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="train adapters alone")
    parser.add_argument("--checkpointing", action="store_true", help="use transformers' own")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--accumulation", type=int, default=4, help="batches for each step")
    options = parser.parse_args()
    transformers.set_seed(0)
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    examples: Any = []
    for _ in range(2 * options.steps * options.accumulation):
        text = "".join(random.choice(SENTENCES).format(random.randrange(99)) for _ in range(80))
        tokens = tokenizer(text)["input_ids"][:LENGTH]
        examples.append({"input_ids": tokens, "labels": tokens})
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=options.accumulation,
            gradient_checkpointing=options.checkpointing,
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(model, settings, train_dataset=examples).train()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy())
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main()
