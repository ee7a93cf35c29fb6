"""Fine-tunes MiniLM with Hugging Face's Trainer and DataLoader workers, for two epochs.

memstow run examples/finetune.py [--short]
"""

import hashlib
import random
import sys
import tempfile
from typing import Any

import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("the train left the station late again", "add flour and butter to a warm pan")


def main(is_short: bool) -> None:
    transformers.set_seed(0)
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    count, longest = (8, 12) if is_short else (160, 250)
    examples = []
    for number in range(count):
        words = random.choices(TOPICS[number % 2].split(), k=random.randint(4, longest))
        examples.append({**tokenizer(" ".join(words)), "label": number % 2})
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=2,
            dataloader_num_workers=2,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        dataset: Any = examples
        transformers.Trainer(
            model, settings, train_dataset=dataset, processing_class=tokenizer
        ).train()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main("--short" in sys.argv)
