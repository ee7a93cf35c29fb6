"""Small programs for `memstow run --report`. Each prints the true sizes that the page must find."""

import json
import sys
import tempfile

import torch
import transformers
from torch import nn

LLAMA = {
    "vocab_size": 4000,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
}


def llama():
    """It is loaded from a file, so its weights are mapped."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trainer(model):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(4000, (12, 256))]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            max_steps=3,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        running = transformers.Trainer(model, settings, train_dataset=rows)
        running.train()
    return model, running.optimizer


def lora():
    import peft

    return trainer(peft.get_peft_model(llama(), peft.LoraConfig(r=4)))


def loop(model, loss_of, optimizer):
    for _ in range(3):
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def resnet():
    config = transformers.ResNetConfig(hidden_sizes=[256, 512], depths=[3, 4], num_labels=10)
    model = transformers.ResNetForImageClassification(config)
    images, labels = torch.randn(16, 3, 64, 64), torch.randint(10, (16,))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    return loop(model, lambda: nn.functional.cross_entropy(model(images).logits, labels), optimizer)


def compiled():
    blocks = (nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(3))
    model = nn.ModuleDict({"layers": nn.Sequential(*blocks)})
    call = torch.compile(model["layers"], backend="memstow")
    return loop(
        model, lambda: call(torch.randn(2048, 128)).sum(), torch.optim.Adam(model.parameters())
    )


def generation():
    model = llama()
    model.generate(torch.randint(4000, (8, 200)), max_new_tokens=5, min_new_tokens=5)
    return model, None


PROGRAMS = {
    "trainer": lambda: trainer(llama()),
    "lora": lora,
    "resnet": resnet,
    "compiled": compiled,
    "generation": generation,
}

if __name__ == "__main__":
    model, optimizer = PROGRAMS[sys.argv[1]]()
    states = optimizer.state.values() if optimizer else ()
    sizes = {
        "weights": sum(each.nbytes for each in (*model.parameters(), *model.buffers())),
        "gradients": sum(p.nbytes for p in model.parameters() if p.requires_grad and optimizer),
        "optimizer state": sum(each.nbytes for state in states for each in state.values()),
    }
    print("\n" + json.dumps(sizes))
