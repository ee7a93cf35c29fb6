"""Real PyTorch programs. Each loads a model and returns a step that takes the step's number."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[int], Tensor]
Compile = Callable[[Any], Any]
"""Wraps the model, or the function that gives the loss."""
Adapt = Callable[[Any], Any]
"""Changes a model's convolutions, before it is compiled."""

LSTM_BUCKETS = (30, 10, 60, 20, 50, 40)
ENCODER_LENGTHS = (72, 256, 24, 140)
GENERATED_TOKENS = 48


@dataclass(frozen=True)
class Workload:
    load: Callable[..., Step]
    """Loads the model and returns its step. Takes a Compile, and for some models an Adapt."""
    steps_a_turn: int = 1
    """Enough steps to pass through every shape, so that all turns do the same work."""


def _unchanged(model: Any) -> Any:
    return model


def _resident(model: nn.Module) -> Any:
    """Reads every weight, so that mapped files count as part of the loaded model."""
    with torch.no_grad():
        for tensor in chain(model.parameters(), model.buffers()):
            tensor.sum()
    return model


def _pretrained(class_name: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return _resident(getattr(transformers, class_name).from_pretrained(name))


def _training(model: nn.Module, loss_of: Step) -> Step:
    model.train()
    return _optimizing(torch.optim.SGD(model.parameters(), lr=1e-4), loss_of)


def _optimizing(optimizer: torch.optim.Optimizer, loss_of: Step) -> Step:

    def step(number: int) -> Tensor:
        loss = loss_of(number)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _inference(model: nn.Module, output_of: Step) -> Step:
    model.eval()
    return torch.inference_mode()(output_of)


def lstm_training(compile: Compile) -> Step:
    vocabulary, width, batch = 10_000, 200, 32
    embed, decode = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
    lstm = nn.LSTM(width, width, num_layers=2)
    tokens = torch.randint(vocabulary, (max(LSTM_BUCKETS) + 1, batch))

    # Dynamo would skip the whole function on meeting an LSTM.
    recur = torch.compiler.disable(lstm.forward)  # type: ignore[no-untyped-call]

    def next_word_loss(words: Tensor, following: Tensor) -> Tensor:
        hidden, _ = recur(embed(words))
        return functional.cross_entropy(decode(hidden).flatten(0, 1), following.flatten())

    compiled: Callable[[Tensor, Tensor], Tensor] = compile(next_word_loss)

    def loss_of(number: int) -> Tensor:
        length = LSTM_BUCKETS[number % len(LSTM_BUCKETS)]
        return compiled(tokens[:length], tokens[1 : length + 1])

    return _training(nn.ModuleList([embed, lstm, decode]), loss_of)


def neural_style(compile: Compile, adapt: Adapt = _unchanged) -> Step:
    """VGG-19 up to conv5_1, with five Gram losses and one content loss. The weights are random."""
    layers: list[nn.Module] = []
    style_layers, channels = [], 3
    for width, convolutions in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 1)):
        style_layers.append(len(layers) + 1)
        for _ in range(convolutions):
            convolution = nn.Conv2d(channels, width, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            layers += [convolution, nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    network = adapt(nn.Sequential(*layers[:-1]).requires_grad_(False))
    content_layer = style_layers[3] + 2

    def features(activation: Tensor) -> list[Tensor]:
        found = []
        for index, layer in enumerate(network):
            activation = layer(activation)
            if index in style_layers:
                flat = activation.flatten(2)[0]
                found.append(flat @ flat.T / flat.numel())
            elif index == content_layer:
                found.append(activation)
        return found

    image = torch.rand(1, 3, 400, 400, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.01)
    targets: list[Tensor] = []

    def style_loss(image: Tensor) -> Tensor:
        pairs = zip(features(image), targets, strict=True)
        return torch.stack([functional.mse_loss(*pair) for pair in pairs]).sum()

    compiled: Callable[[Tensor], Tensor] = compile(style_loss)

    def loss_of(number: int) -> Tensor:
        if not targets:
            targets.extend(features(torch.rand_like(image)))
        return compiled(image)

    return _optimizing(optimizer, loss_of)


def resnet50(
    compile: Compile, adapt: Adapt = _unchanged, *, train: bool, pretrained: bool = True
) -> Step:
    if pretrained:
        model = _pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    else:
        model = _random_resnet()
    # The first call would otherwise set this, and so force a second compilation.
    model.config.problem_type = "single_label_classification"
    model = compile(adapt(model))
    images = torch.randn(8 if train else 16, 3, 224, 224)
    labels = torch.randint(1000, (len(images),))
    if train:
        return _training(model, lambda _: model(images, labels=labels).loss)
    return _inference(model, lambda _: model(images).logits)


def unet_training(compile: Compile) -> Step:
    """A U-Net of four levels with random weights. Its skip connections make long lifetimes."""

    def stage(channels: int, width: int) -> nn.Module:
        convolutions = (nn.Conv2d(each, width, 3, padding=1) for each in (channels, width))
        layers = ((each, nn.BatchNorm2d(width), nn.ReLU(inplace=True)) for each in convolutions)
        return nn.Sequential(*chain.from_iterable(layers))

    widths = (32, 64, 128, 256)
    downs = nn.ModuleList(map(stage, (3, *widths), widths))
    ups = nn.ModuleList(stage(3 * width, width) for width in reversed(widths[:-1]))
    classify = nn.Conv2d(widths[0], 2, 1)
    images, masks = torch.randn(2, 3, 192, 192), torch.randint(2, (2, 192, 192))

    def mask_loss() -> Tensor:
        skips: list[Tensor] = []
        for down in downs:
            skips.append(down(functional.max_pool2d(skips[-1], 2) if skips else images))
        hidden = skips.pop()
        for up in ups:
            hidden = up(torch.cat([functional.interpolate(hidden, scale_factor=2), skips.pop()], 1))
        return functional.cross_entropy(classify(hidden), masks)

    loss_of = compile(mask_loss)
    return _training(nn.ModuleList([downs, ups, classify]), lambda _: loss_of())


def large_image(compile: Compile) -> Step:
    model = compile(_pretrained("ResNetForImageClassification", "microsoft/resnet-50"))
    image = torch.randn(1, 3, 1536, 1536)
    return _inference(model, lambda _: model(image).logits)


def large_vocabulary(compile: Compile) -> Step:
    """A loss over 16,000 words for 2,048 tokens, whose logits dwarf everything else."""
    embed, decode = nn.Embedding(16_000, 64), nn.Linear(64, 16_000, bias=False)
    tokens = torch.randint(16_000, (2048,))
    loss_of = compile(lambda: functional.cross_entropy(decode(embed(tokens)), tokens))
    return _training(nn.ModuleList([embed, decode]), lambda _: loss_of())


def _random_resnet(**layout: Any) -> Any:
    import transformers

    config = transformers.ResNetConfig(**{"num_labels": 1000, **layout})
    return transformers.ResNetForImageClassification(config)


def minilm(compile: Compile, *, train: bool) -> Step:
    model = compile(_pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"))
    tokens = torch.randint(1000, 30_000, (8 if train else 32, 256))
    if train:
        return _training(model, lambda _: model(tokens).last_hidden_state.square().mean())

    def embed(number: int) -> Tensor:
        length = ENCODER_LENGTHS[number % len(ENCODER_LENGTHS)]
        hidden: Tensor = model(tokens[:, :length]).last_hidden_state
        return hidden.mean(1)

    return _inference(model, embed)


def distilgpt2_training(compile: Compile) -> Step:
    model = compile(_pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"))
    tokens = torch.randint(50_000, (4, 128))
    return _training(model, lambda _: model(tokens, labels=tokens, use_cache=False).loss)


def varying_images(compile: Compile, adapt: Adapt = _unchanged) -> Step:
    """ResNet-18 on one image of 160 by 100 to 1,600 pixels, a new width nearly every step."""
    widths = [64, 128, 256, 512]
    model = compile(adapt(_random_resnet(layer_type="basic", depths=[2] * 4, hidden_sizes=widths)))

    def classify(number: int) -> Tensor:
        width = random.Random(number).randint(100, 1600)
        logits: Tensor = model(torch.randn(1, 3, 160, width)).logits
        return logits

    return _inference(model, classify)


def many_kernels(compile: Compile, adapt: Adapt = _unchanged) -> Step:
    """Trains MobileNetV2 on tiny images: many distinct kernels, and little work to hide a miss."""
    import transformers

    config = transformers.MobileNetV2Config()
    model = compile(adapt(transformers.MobileNetV2Model(config)))
    images = torch.randn(2, 3, 96, 96)
    return _training(model, lambda _: model(images).pooler_output.square().mean())


def text_generation(compile: Compile) -> Step:
    """Generates one token a step with distilgpt2, from a new prompt every 48 steps."""
    model = compile(_pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"))
    last: Any = None

    def next_token(number: int) -> Tensor:
        nonlocal last
        if number % GENERATED_TOKENS == 0:
            last = model(torch.randint(50_000, (4, random.Random(number).randint(8, 64))))
        else:
            last = model(last.logits[:, -1:].argmax(2), past_key_values=last.past_key_values)
        tokens: Tensor = last.logits[:, -1].argmax(1)
        return tokens

    return _inference(model, next_token)


def mlp(compile: Compile, *, width: int, lengths: Sequence[int], train: bool) -> Step:
    layers = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU()))
    model = compile(nn.Sequential(*layers))
    rows = torch.randn(max(lengths), width)
    run = _training if train else _inference
    return run(model, lambda number: model(rows[: lengths[number % len(lengths)]]).mean())


MODELS = {
    "LSTM training": Workload(lstm_training, len(LSTM_BUCKETS)),
    "Neural Style": Workload(neural_style),
    "ResNet-50 inference": Workload(partial(resnet50, train=False)),
    "ResNet-50 training": Workload(partial(resnet50, train=True)),
    "MiniLM inference": Workload(partial(minilm, train=False), len(ENCODER_LENGTHS)),
    "MiniLM training": Workload(partial(minilm, train=True)),
    "distilgpt2 training": Workload(distilgpt2_training),
}
# Hard cases for static steps: little repeats, or there is little work to hide the cost of a call.
_SHUFFLED = random.Random(0).sample(range(1, 5001), 5000)
IRREGULAR = {
    "text generation": Workload(text_generation, GENERATED_TOKENS),
    "5,000 lengths": Workload(partial(mlp, width=64, lengths=_SHUFFLED, train=False), 250),
    "tiny MLP": Workload(partial(mlp, width=32, lengths=[16], train=True), 250),
}
WORKLOADS = {
    **MODELS,
    **IRREGULAR,
    "U-Net training": Workload(unet_training),
    "ResNet-50, large image": Workload(large_image),
    "large vocabulary": Workload(large_vocabulary),
    "varying images": Workload(varying_images, 10),
    "many kernels": Workload(many_kernels, 2),
    "demo": Workload(partial(resnet50, train=False, pretrained=False)),
    "training demo": Workload(partial(resnet50, train=True, pretrained=False)),
}
