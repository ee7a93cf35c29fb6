"""What `memstow run` adds to each Python process: hook each framework once it is imported.

memstow.pth imports this at start-up, and only under `memstow run`. It stands outside the package
and imports nothing new, so that a process that never imports a framework pays for nothing else.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# What each framework has, and a user's own module of the same name would not.
_MARKS = {"torch": "_C", "numpy": "ndarray", "cupy": "ndarray"}


class _Watcher:
    """An import finder that finds nothing itself, and acts after one module's import has run."""

    def __init__(self, name: str, action: "Callable[[], None]") -> None:
        self.name = name
        self._action = action
        self._searching = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self.name or self._searching:
            return None
        # Python holds its global import lock while a finder runs. That makes the flag safe among
        # threads, and means that importing anything here could deadlock.
        self._searching = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching = False
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == name and hasattr(module, _MARKS[name]) and self in sys.meta_path:
                # A new list, since another thread may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: "Callable[[], None]") -> bool:
    """Calls `action` once a framework has been imported.

    It does nothing and returns False if another action is waiting for that framework already.
    """
    if any(isinstance(finder, _Watcher) and finder.name == name for finder in sys.meta_path):
        return False
    sys.meta_path.insert(0, _Watcher(name, action))
    return True


def start() -> None:
    """Watches for the frameworks' imports, and arranges for the summary at exit.

    It is safe to call twice, since in a virtual environment Python may read a .pth file twice.
    """
    if not after_import("torch", lambda: _hook("torch")):
        return
    after_import("numpy", lambda: _hook("numpy"))
    after_import("cupy", lambda: _hook("cupy"))
    root_pid = os.getpid()
    if os.environ["MEMSTOW_RUN_PID"] == str(root_pid):
        import atexit

        atexit.register(_summarise, root_pid)


def _hook(framework: str) -> None:
    from memstow.cli._session import on_import

    on_import(framework)


def _summarise(root_pid: int) -> None:
    if os.getpid() != root_pid:
        return
    from memstow.cli._session import print_summary

    print_summary()
    # Python dies of SIGINT after an unhandled Ctrl-C, but forgets to once any source text is run,
    # as the imports above may do. Raising it from source text reminds it.
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        from contextlib import suppress

        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
