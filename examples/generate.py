"""Samples text from distilgpt2, for batches of prompts of varying length.

memstow run examples/generate.py [--short]
"""

import hashlib
import sys
from typing import Any

import torch
import transformers

MODEL = "distilbert/distilgpt2"


def main(is_short: bool) -> None:
    transformers.set_seed(0)
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    digest = hashlib.sha256()
    for count, repeats in ((2, 1),) if is_short else ((4, 30), (16, 10), (1, 60), (8, 40), (2, 3)):
        inputs = tokenizer(
            ["The memory of a running program is " * repeats] * count, return_tensors="pt"
        )
        output = model.generate(
            **inputs,
            do_sample=True,
            max_new_tokens=4 if is_short else 48,
            pad_token_id=tokenizer.eos_token_id,
        )
        print(repr(tokenizer.decode(output[0, -12:])))
        digest.update(output.numpy())
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main("--short" in sys.argv)
