"""Measures the planner and prints Markdown tables."""

import argparse
from pathlib import Path

from benchmarks.planner import corpus, onnx_models, scale
from benchmarks.terminal import describe_machine

CORPUS_PARTS = {"buffers": corpus.buffers, "graphs": corpus.graphs, "traces": corpus.traces}
OTHER_PARTS = {"onnx": onnx_models.measure, "scale": scale.measure}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="holds buffers/, graphs/ and traces/")
    parts = [*CORPUS_PARTS, *OTHER_PARTS]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    print(describe_machine())
    for part in options.parts:
        if part in OTHER_PARTS:
            print(OTHER_PARTS[part](), flush=True)
        elif options.data is None:
            print(f"\nSkipped {part}: it needs a data folder (make bench DATA=folder).")
        elif not (options.data / part / "baselines.csv").exists():
            parser.error(f"{options.data / part} has no baselines.csv")
        else:
            print(CORPUS_PARTS[part](options.data / part), flush=True)


if __name__ == "__main__":
    main()
