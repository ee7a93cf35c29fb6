"""Published ONNX models: an encoder, a merged decoder and two voices."""

import memstow
from benchmarks.planner.corpus import excess, timed
from benchmarks.terminal import MiB, table

MODELS = {
    "MiniLM": (
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        {"batch_size": 32, "sequence_length": 128},
    ),
    "Whisper's merged decoder": (
        ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
        {"batch_size": 1, "decoder_sequence_length": 1, "past_decoder_sequence_length": 100}
        | {"encoder_sequence_length": 1500, "encoder_sequence_length_out": 1500},
    ),
    "Piper": (
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {"batch_size": 1, "phonemes": 100, "/Range_output_0:0": 400},
    ),
    "Kokoro": (
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        {"sequence_length": 60, "unk__368": 150},
    ),
}


def measure() -> str:
    from huggingface_hub import hf_hub_download

    rows = []
    for name, (source, dims) in MODELS.items():
        graph, loading = timed(memstow.load, hf_hub_download(*source), dims)
        plan, planning = timed(memstow.plan, graph)
        least = memstow.plan(graph, reorder=True, nest=True)
        counts = plan.unshared_bytes, plan.arena_bytes, least.arena_bytes
        unshared, arena, nested = (f"{count / MiB:,.1f}" for count in counts)
        above = excess(plan.arena_bytes, plan.lower_bound)
        rows.append([name, unshared, arena, above, nested, f"{loading:.2f}", f"{planning:.2f}"])
    header = ["Unshared, MiB", "Arena, MiB", "Above the bound", "Reordered and nested, MiB"]
    return table("ONNX", ["Model", *header, "Load, s", "Plan, s"], rows)
