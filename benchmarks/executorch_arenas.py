"""Runs exported models in ExecuTorch's own runtime, on its default plans and on memstow's."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.memory_planning import get_node_tensor_specs
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime

import memstow
from benchmarks.terminal import MiB, table

Example = tuple[torch.nn.Module, torch.Tensor]


class Run(NamedTuple):
    arenas: list[int]
    """The bytes of each memory id, from 1."""
    lower_bound: int
    """The most bytes that are live at once, outside any branches."""
    seconds: float
    outputs: list[list[torch.Tensor]]


class FirstOutput(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


def _on_images(config: Any) -> Example:
    return FirstOutput(config), torch.randn(1, 3, 224, 224)


def _on_tokens(config: Any) -> Example:
    return FirstOutput(config), torch.randint(1000, (1, 128))


_SMALL = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
MODELS: dict[str, Callable[[], Example]] = {
    "ResNet-18": lambda: _on_images(
        transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
        )
    ),
    "MobileNetV2": lambda: _on_images(transformers.MobileNetV2Config()),
    "ConvNeXt": lambda: _on_images(transformers.ConvNextConfig(depths=[2, 2, 2, 2])),
    "ViT": lambda: _on_images(transformers.ViTConfig(num_hidden_layers=6, **_SMALL)),
    "BERT": lambda: _on_tokens(transformers.BertConfig(num_hidden_layers=6, **_SMALL)),
    "Llama": lambda: _on_tokens(
        transformers.LlamaConfig(num_hidden_layers=6, use_cache=False, **_SMALL)
    ),
}


def run(program: Any, planning: Any, inputs: Sequence[torch.Tensor]) -> Run:
    """Plans an exported program, and calls it on each input in turn."""
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    start = time.perf_counter()
    lowered = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
    seconds = time.perf_counter() - start
    nodes = lowered.exported_program().graph.nodes
    specs = {spec for node in nodes for spec in get_node_tensor_specs(node)}
    buffers = [
        memstow.Buffer(spec.allocated_memory, spec.lifetime[0], spec.lifetime[1] + 1)
        for spec in specs
        if spec.mem_offset is not None
    ]
    method = Runtime.get().load_program(lowered.buffer).load_method("forward")
    return Run(
        lowered.executorch_program.execution_plan[0].non_const_buffer_sizes[1:],
        memstow.pack(buffers, timeout=0).lower_bound,
        seconds,
        [[output.clone() for output in method.execute([each])] for each in inputs],
    )


def compare(example: Example) -> tuple[Run, Run]:
    """The runs on the default plan and on memstow's. Raises if any bit of an output differs."""
    model, x = example
    program = torch.export.export(model.eval(), (x,))
    default = run(program, MemoryPlanningPass(), [x])
    ours = run(program, memstow.executorch.planning_pass(), [x])
    torch.testing.assert_close(ours.outputs, default.outputs, rtol=0, atol=0)
    torch.testing.assert_close(ours.outputs[0][0], model(x), rtol=1e-3, atol=1e-3)
    return default, ours


def main() -> None:
    warnings.simplefilter("ignore")
    rows = []
    for name, make in MODELS.items():
        default, ours = compare(make())
        sizes = sum(default.arenas), sum(ours.arenas), ours.lower_bound
        times = f"{default.seconds:.1f}", f"{ours.seconds:.1f}"
        rows.append([name, *(f"{size / MiB:.3f}" for size in sizes), *times])
    header = ["Model", "Default", "memstow", "Bound", "Default, s", "memstow, s"]
    print(table("Arenas in MiB, and the time of to_executorch", header, rows))


if __name__ == "__main__":
    main()
