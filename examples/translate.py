"""Fine-tunes T5-small with accelerate, on random tokens. Nothing in it mentions memstow.

memstow run --budget auto examples/translate.py [--checkpointing]
"""

import hashlib
import sys

import torch
import transformers
from accelerate import Accelerator

MODEL = "google-t5/t5-small"


def main() -> None:
    transformers.set_seed(0)
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    accelerator = Accelerator()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).train()
    if "--checkpointing" in sys.argv:
        model.gradient_checkpointing_enable()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    for length in (192, 256):
        source, target = (
            torch.randint(32000, (4, n), device=accelerator.device) for n in (length, 96)
        )
        accelerator.backward(model(input_ids=source, labels=target).loss)
        optimizer.step()
        optimizer.zero_grad()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy())
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main()
