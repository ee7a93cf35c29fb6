"""memstow's errors. Each also derives from the built-in that a caller would catch."""


class Error(Exception):
    """The base of every error that memstow raises."""


class ArgumentError(Error, ValueError, TypeError):
    """An argument has a value or type that cannot be used."""


class DeviceError(Error, RuntimeError, ValueError):
    """A device is unknown or cannot be used."""


class HookError(Error, RuntimeError):
    """A framework's hook could not be built or installed."""


class HookWarning(UserWarning):
    """The hook is installed, but something needs attention."""
