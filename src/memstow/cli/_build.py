"""Compile the PyTorch hook now, for an image that ships no compiler."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It prints the hook's path. MEMSTOW_CACHE_DIR chooses the folder."


def execute(options: argparse.Namespace) -> int:
    from memstow.torch._hooks.build import build_hook, check_version, find_torch

    torch = find_torch()
    check_version(torch)
    print(build_hook(torch, must_cache=True))
    return 0
