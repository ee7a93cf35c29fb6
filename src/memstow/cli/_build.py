"""Compile the PyTorch hook and fit's recorder now, for an image that ships no compiler."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It prints the hook's path. MEMSTOW_CACHE_DIR chooses the folder."


def execute(options: argparse.Namespace) -> int:
    from memstow.torch._hooks.build import build_hook, build_recorder, check_version, find_torch

    torch = find_torch()
    check_version(torch)
    hook = build_hook(torch, must_cache=True)
    build_recorder(torch, must_cache=True)
    print(hook)
    return 0
