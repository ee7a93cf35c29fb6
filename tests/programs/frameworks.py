"""Trains small models under each framework, and prints a digest of each one's weights as JSON.

Arguments: "plain" or a budget for an explicit `memstow.fit`, a folder, and the ways to train.
"""

import hashlib
import json
import os
import signal
import sys

import torch
import transformers
from torch import nn

BUDGET, FOLDER, *WAYS = sys.argv[1:]


def fitted(model, optimizer=None):
    if BUDGET != "plain":
        import memstow

        memstow.fit(model, optimizer, budget=BUDGET)
    return model


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=4000,
        hidden_size=96,
        intermediate_size=384,
        num_hidden_layers=8,
        num_attention_heads=4,
        attention_dropout=0.1,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def texts(count):
    rows = torch.randint(4000, (count, 128), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def trainer(model=None, *, callbacks=(), resumes=False, **options):
    model = fitted(model or language_model())
    settings = transformers.TrainingArguments(
        FOLDER,
        max_steps=4,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    transformers.Trainer(
        model, settings, train_dataset=texts(32), eval_dataset=texts(4), callbacks=list(callbacks)
    ).train(resume_from_checkpoint=resumes or None)
    return model


def lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)
    return trainer(peft.get_peft_model(language_model(), config))


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), language_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    fitted(model, optimizer)
    for number in range(3):
        tokens = torch.randint(4000, (4, 128))
        outputs = model(input_ids=tokens, labels=tokens)
        assert (outputs.logits.dtype, outputs.logits.shape) == (torch.float32, (4, 128, 4000))
        # The logits are read in one step alone, and a gradient then flows through their copy.
        extra = outputs.logits[0, :4].square().mean() if number == 0 else 0
        loss = outputs.loss + extra
        del outputs
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_lightning():
    import lightning

    class Wrapper(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = language_model()

        def training_step(self, batch):
            return self.network(**batch).loss

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    model, batches = fitted(Wrapper()), torch.utils.data.DataLoader(texts(12), batch_size=4)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=1, **options).fit(
        model, batches, batches
    )
    return model


def distillation():
    teacher, student = fitted(language_model().eval()), fitted(language_model())
    optimizer = torch.optim.AdamW(student.parameters())
    for _ in range(3):
        tokens = torch.randint(4000, (4, 128))
        with torch.no_grad():
            labels = teacher(tokens).logits.argmax(-1).flatten()
        nn.functional.cross_entropy(student(tokens).logits.flatten(0, 1), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return student


def compiled(backend, *, whole=False):
    def block():
        return nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.Tanh())

    model = nn.Sequential(*(block() for _ in range(8)))
    for part in () if whole else model:
        part.compile(backend=backend)
    optimizer = torch.optim.AdamW(model.parameters())
    fitted(model, optimizer)
    forward = torch.compile(model, backend=backend, fullgraph=True) if whole else model
    for _ in range(3):
        forward(
            torch.randn(256 if whole else 2048, 128, requires_grad=True)
        ).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


TRAINERS = {
    "trainer": trainer,
    "bf16": lambda: trainer(bf16=True),
    "lora": lora,
    "killed": lambda: trainer(callbacks=[Killer()]),
    "resumed": lambda: trainer(resumes=True),
    "accelerate": with_accelerate,
    "lightning": with_lightning,
    "distillation": distillation,
    "inductor": lambda: compiled("inductor"),
    "backend": lambda: compiled("memstow"),
    "whole": lambda: compiled("aot_eager", whole=True),
}


def main():
    import gc

    import memstow

    memstow.install()
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    results = {}
    for way in WAYS:
        while gc.collect():
            pass
        transformers.set_seed(0)
        memstow.reset_peak()
        model = TRAINERS[way]()
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        jobs = memstow.explain().jobs
        results[way] = {
            "digest": hashlib.sha256(weights).hexdigest(),
            "peak": memstow.stats().peak_live_bytes,
            "evicted": bool(jobs and (jobs[-1].recomputed or jobs[-1].offloaded_bytes)),
        }
        del model
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
    print("results", json.dumps(results))


if __name__ == "__main__":
    main()
