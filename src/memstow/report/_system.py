"""The facts about this system that decide how memstow behaves."""

import platform
import re
import resource
import shlex
from pathlib import Path
from typing import TypedDict

from memstow._errors import HookError
from memstow._sizes import format_size
from memstow._version import __version__
from memstow.runtime._devices import memory_info
from memstow.torch._hooks import build


class System(TypedDict):
    memstow: str
    python: str
    kernel: str
    free_bytes: int
    total_bytes: int
    address_limit_bytes: int | None
    huge_pages: str
    torch: str | None
    compiler: str | None
    cache: str
    hook: str | None


def inspect_system() -> System:
    free_bytes, total_bytes = memory_info()
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    compiler = build.find_compiler()
    version: str | None
    hook: Path | None
    try:
        torch = build.find_torch()
        version, hook = torch.version, build.cached_hook_path(torch)
    except HookError:
        version = hook = None
    return System(
        memstow=__version__,
        python=platform.python_version(),
        kernel=f"{platform.system()} {platform.release()} {platform.machine()}",
        free_bytes=free_bytes,
        total_bytes=total_bytes,
        address_limit_bytes=None if address_limit == resource.RLIM_INFINITY else address_limit,
        huge_pages=_huge_page_mode(),
        torch=version,
        compiler=shlex.join(compiler) if compiler else None,
        cache=str(build.cache_folder()),
        hook=str(hook) if hook and build.is_intact(hook) else None,
    )


def render_system(system: System) -> str:
    address_limit = system["address_limit_bytes"]
    rows = {
        "memstow": system["memstow"],
        "python": system["python"],
        "kernel": system["kernel"],
        "memory": f"{format_size(system['free_bytes'])} free of "
        f"{format_size(system['total_bytes'])}",
        "ulimit -v": "none" if address_limit is None else format_size(address_limit),
        "huge pages": system["huge_pages"],
        "torch": system["torch"] or "not installed; run `pip install torch`",
        "compiler": system["compiler"] or "not found; the hook needs one once (`apt install g++`)",
        "cache": system["cache"],
        "hook": system["hook"] or "not built; the first run builds it, or `memstow build`",
    }
    return "\n".join(f"{name:12}{value}" for name, value in rows.items())


def _huge_page_mode() -> str:
    try:
        modes = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        modes = ""
    chosen = re.search(r"\[(\w+)\]", modes)
    return chosen[1] if chosen else "unavailable"
