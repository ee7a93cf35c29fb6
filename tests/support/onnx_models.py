"""Small real models, exported to ONNX with an input "x" and the dimensions "batch" and "size"."""

import warnings

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def export_model(architecture, path):
    if architecture == "bert":
        config = transformers.BertConfig(vocab_size=9, hidden_size=48, num_hidden_layers=2)
        example, axes = torch.ones(2, 7, dtype=torch.long), {0: "batch", 1: "size"}
    else:
        config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8)
        example, axes = torch.ones(2, 3, 32, 32), {0: "batch", 3: "size"}
    model = FirstOutput(transformers.AutoModel.from_config(config)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (example,), path, input_names=["x"], dynamic_axes={"x": axes}, dynamo=False
        )
