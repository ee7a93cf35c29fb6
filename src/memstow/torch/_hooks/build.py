"""Compiles the hook and the recorder against the installed PyTorch, and keeps them in a cache."""

import atexit
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from memstow import _core
from memstow._errors import HookError, HookWarning
from memstow.runtime._devices import memory_info
from memstow.torch._hooks.library import OLDEST_TORCH_FOR_FIT

# c10::Allocator has the same declaration in this whole range of releases.
OLDEST_TORCH = (2, 5)
NEWEST_TORCH = (2, 16)

_COMPILE_SECONDS = 600
# What compiling one unit of the recorder takes.
_COMPILER_BYTES = 900 * 2**20
_NEEDS_MEMORY = "It needs 900 MiB of memory: run `memstow build` where there is that much"
_NEEDS_COMPILER = "Name a C++20 compiler in CXX, or upgrade memstow"


@dataclass(frozen=True)
class Library:
    """C++ sources that ship with memstow. Each unit lists patterns of files to compile as one."""

    title: str
    prefix: str
    folder: Path
    units: tuple[tuple[str, ...], ...]
    flags: tuple[str, ...] = ()


HOOK = Library("hook", "torch", Path(_core.__file__).parent / "_hooks", (("*.cpp",),))
# Most of the time goes on PyTorch's headers. The units need different ones, and compile at once.
RECORDER = Library(
    "recorder",
    "recorder",
    Path(_core.__file__).parent / "_recorder",
    (
        ("hooks/recorder/engine.cpp", "hooks/recorder/deferred.cpp", "tape/*.cpp", "offload/*.cpp"),
        ("hooks/recorder/*.cpp",),
    ),
    ("-O1", "-ltorch_cpu"),
)


@dataclass(frozen=True)
class TorchInstallation:
    folder: Path
    version: str

    @property
    def c10_library(self) -> Path:
        return self.folder / "lib" / "libc10.so"

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])


def find_torch() -> TorchInstallation:
    """Locates torch without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise HookError("PyTorch is not installed; run `pip install torch`")
    folder = Path(spec.origin).parent
    try:
        match = re.search(r"__version__ = ['\"](.+?)['\"]", (folder / "version.py").read_text())
    except OSError:
        match = None
    if match is None:
        raise HookError(f"{spec.origin} is not PyTorch; rename it, or reinstall torch")
    return TorchInstallation(folder, match[1])


def find_compiler() -> list[str] | None:
    """The command in CXX if that is set, or else a compiler on PATH."""
    chosen = os.environ.get("CXX", "").strip()
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    return None


def cache_folder() -> Path:
    if chosen := os.environ.get("MEMSTOW_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    import platformdirs

    return platformdirs.user_cache_path("memstow")


def cached_hook_path(torch: TorchInstallation, library: Library = HOOK) -> Path:
    """Where a library for this PyTorch is cached.

    The name depends only on file contents, so that a cache can be copied between images.
    """
    digest = hashlib.sha256(os.uname().machine.encode())
    try:
        sources = sorted(each for each in library.folder.rglob("*") if each.is_file())
        for path in (*sources, torch.folder / "version.py", torch.c10_library):
            digest.update(path.read_bytes())
    except OSError as error:
        raise HookError(f"cannot read {error.filename}; reinstall torch and memstow") from error
    return cache_folder() / f"{library.prefix}-{torch.version}-{digest.hexdigest()[:16]}.so"


def check_version(torch: TorchInstallation) -> None:
    known = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    if torch.release < OLDEST_TORCH:
        raise HookError(f"torch {torch.version} is too old; install a torch from {known}")
    if torch.release > NEWEST_TORCH:
        warnings.warn(
            f"memstow is untested with torch {torch.version}. If anything goes wrong, upgrade "
            f"memstow or install a torch from {known}",
            HookWarning,
            stacklevel=2,
        )


def build_hook(
    torch: TorchInstallation, library: Library = HOOK, *, must_cache: bool = False
) -> Path:
    """Compiles a library unless it is cached, and returns its path.

    Any number of processes may call this at once. If the cache cannot be written, it builds in a
    temporary folder, unless `must_cache` is set.
    """
    path = cached_hook_path(torch, library)
    if is_intact(path):
        return path
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_intact(path):
                _compile(torch, library, path)
    except OSError as error:
        problem = (
            f"cannot write to the cache {path.parent} ({error.strerror or error}); "
            "set MEMSTOW_CACHE_DIR to a folder that you can write to"
        )
        if must_cache:
            raise HookError(problem) from error
        try:
            path = _temporary_folder() / path.name
            _compile(torch, library, path)
        except OSError:
            raise HookError(problem) from error
        warnings.warn(f"{problem}. Until then each run compiles anew", HookWarning, stacklevel=2)
    return path


def build_recorder(torch: TorchInstallation, *, must_cache: bool = False) -> None:
    if torch.release >= OLDEST_TORCH_FOR_FIT:
        build_hook(torch, RECORDER, must_cache=must_cache)


def is_intact(path: Path) -> bool:
    """Whether a cached hook is complete, going by the SHA-256 digest appended to it.

    Loading a truncated library would crash the process.
    """
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="memstow-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _compile(torch: TorchInstallation, library: Library, destination: Path) -> None:
    compiler = find_compiler()
    if compiler is None:
        where = f"CXX={os.environ['CXX']} was not found" if os.environ.get("CXX") else "none found"
        raise HookError(
            f"the PyTorch {library.title} needs a C++ compiler, once ({where}). Install one "
            "(`apt install g++`) or name it in CXX; or run `memstow build` where there is one, "
            f"and copy its cache to {cache_folder()}"
        )
    release = "{}{:02}".format(*torch.release)
    flags = [*compiler_flags(torch), *library.flags, f"-DMEMSTOW_TORCH={release}"]
    flags += ["-I", str(library.folder)]
    what = f"the {library.title} for torch {torch.version}"
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        output, units = Path(scratch) / destination.name, _write_units(library, Path(scratch))
        if len(units) > 1:
            objects = [f"{unit}.o" for unit in units]
            _run([[*compiler, "-c", unit, *flags, "-o", f"{unit}.o"] for unit in units], what)
            units = objects
        _run([[*compiler, *units, *flags, "-o", str(output)]], what)
        if not output.exists():
            raise HookError(f"{compiler[0]} made nothing of {what}. Name a C++20 compiler in CXX")
        digest = hashlib.sha256(output.read_bytes()).digest()
        with output.open("ab") as file:
            file.write(digest)
        output.replace(destination)


def _write_units(library: Library, folder: Path) -> list[str]:
    """Writes a source file for each unit, which includes the files that no earlier one has."""
    units, taken = [], set[Path]()
    for number, patterns in enumerate(library.units):
        files = sorted({file for each in patterns for file in library.folder.glob(each)} - taken)
        taken.update(files)
        units.append(str(folder / f"unit{number}.cpp"))
        names = (file.relative_to(library.folder) for file in files)
        Path(units[-1]).write_text("".join(f'#include "{name}"\n' for name in names))
    return units


def _run(commands: list[list[str]], what: str) -> None:
    """Runs a compiler's commands side by side. Several take long, so they show their time."""
    from concurrent.futures import ThreadPoolExecutor, wait

    from tqdm import tqdm

    def run(command: list[str]) -> None:
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_COMPILE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HookError(f"could not run {command[0]} ({error}); name another in CXX") from error
        if result.returncode != 0:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise HookError(
                f"{command[0]} could not build {what} "
                f"({errors[0] if errors else f'exit status {result.returncode}'}). "
                + (_NEEDS_MEMORY if "Killed" in result.stderr else _NEEDS_COMPILER)
            )

    has_room = memory_info("cpu")[0] >= len(commands) * _COMPILER_BYTES
    shown = f"memstow: compiling {what}, once: {{elapsed}}"
    # A log gets a line for each update, where a terminal shows only the last.
    is_long, interval = len(commands) > 1, 1 if sys.stderr.isatty() else 10
    with (
        ThreadPoolExecutor(len(commands) if has_room else 1) as threads,
        tqdm(bar_format=shown, disable=not is_long, mininterval=interval, miniters=0) as progress,
    ):
        runs = [threads.submit(run, command) for command in commands]
        while wait(runs, timeout=0.5).not_done:
            progress.update(0)
        for each in runs:
            each.result()


def compiler_flags(torch: TorchInstallation) -> list[str]:
    """The flags for a library that links to libc10. It is loaded after torch, so needs no rpath."""
    # The old ABI shows in the mangled name of a c10 function that takes a std::string. Looking for
    # the new ABI would mislead, since parts of libstdc++ in the library always have it.
    new_abi = b"torchCheckFailEPKcS2_jRKSs" not in torch.c10_library.read_bytes()
    return [
        "-std=c++20" if torch.release >= (2, 12) else "-std=c++17",
        *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}",
        *("-isystem", str(torch.folder / "include")),
        *("-L", str(torch.c10_library.parent), "-lc10"),
    ]
