"""Trains ResNet-50 with Lightning, on random images. Nothing in it mentions memstow.

memstow run --budget auto examples/classify_images.py [--checkpointing]
"""

import hashlib
import sys
from functools import partial
from typing import Any

import lightning
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, is_checkpointed: bool) -> None:
        super().__init__()
        config = transformers.ResNetConfig(num_labels=100)
        self.network: Any = transformers.ResNetForImageClassification(config)
        for stage in self.network.resnet.encoder.stages if is_checkpointed else ():
            for block in stage.layers:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]).logits, batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    torch.manual_seed(0)
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    model = Classifier("--checkpointing" in sys.argv)
    images = TensorDataset(torch.randn(32, 3, 224, 224), torch.randint(100, (32,)))
    trainer = lightning.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model, DataLoader(images, batch_size=16))
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy())
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main()
