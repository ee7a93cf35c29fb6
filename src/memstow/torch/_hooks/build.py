"""Compiles the hook against the installed PyTorch, and keeps the result in a cache."""

import atexit
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from memstow import _core
from memstow._errors import HookError, HookWarning

# c10::Allocator has the same declaration in this whole range of releases.
OLDEST_TORCH = (2, 5)
NEWEST_TORCH = (2, 16)

_SOURCES = Path(_core.__file__).parent / "_hooks"
_COMPILE_SECONDS = 600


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


def cached_hook_path(torch: TorchInstallation) -> Path:
    """Where the hook for this PyTorch is cached.

    The name depends only on file contents, so that a cache can be copied between images.
    """
    digest = hashlib.sha256(os.uname().machine.encode())
    try:
        for path in (*sorted(_SOURCES.iterdir()), torch.folder / "version.py", torch.c10_library):
            digest.update(path.read_bytes())
    except OSError as error:
        raise HookError(f"cannot read {error.filename}; reinstall torch and memstow") from error
    return cache_folder() / f"torch-{torch.version}-{digest.hexdigest()[:16]}.so"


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


def build_hook(torch: TorchInstallation, *, must_cache: bool = False) -> Path:
    """Compiles the hook unless it is cached, and returns its path.

    Any number of processes may call this at once. If the cache cannot be written, it builds in a
    temporary folder, unless `must_cache` is set.
    """
    path = cached_hook_path(torch)
    if is_intact(path):
        return path
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_intact(path):
                _compile(torch, path)
    except OSError as error:
        problem = (
            f"cannot write to the cache {path.parent} ({error.strerror or error}); "
            "set MEMSTOW_CACHE_DIR to a folder that you can write to"
        )
        if must_cache:
            raise HookError(problem) from error
        try:
            path = _temporary_folder() / path.name
            _compile(torch, path)
        except OSError:
            raise HookError(problem) from error
        warnings.warn(f"{problem}. Until then each run compiles anew", HookWarning, stacklevel=2)
    return path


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


def _compile(torch: TorchInstallation, destination: Path) -> None:
    compiler = find_compiler()
    if compiler is None:
        where = f"CXX={os.environ['CXX']} was not found" if os.environ.get("CXX") else "none found"
        raise HookError(
            f"the PyTorch hook needs a C++ compiler, once ({where}). Install one "
            "(`apt install g++`) or name it in CXX; or run `memstow build` where there is one, "
            f"and copy its cache to {cache_folder()}"
        )
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        output = Path(scratch) / destination.name
        command = [*compiler, *map(str, sorted(_SOURCES.glob("*.cpp"))), *compiler_flags(torch)]
        try:
            result = subprocess.run(
                [*command, "-o", str(output)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_COMPILE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HookError(
                f"could not run {compiler[0]} ({error}); name another in CXX"
            ) from error
        if result.returncode != 0 or not output.exists():
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise HookError(
                f"{compiler[0]} could not build the hook for torch {torch.version} "
                f"({errors[0] if errors else f'exit status {result.returncode}'}). "
                "Name a C++20 compiler in CXX, or upgrade memstow"
            )
        digest = hashlib.sha256(output.read_bytes()).digest()
        with output.open("ab") as library:
            library.write(digest)
        output.replace(destination)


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
