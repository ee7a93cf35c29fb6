"""Imports the modules in its arguments once, and then forks a `python` for each request.

The first argument is the descriptor on which the requests arrive. A child runs its program as
`__main__`, and exits as any Python process does.
"""


def serve():
    """Returns only in a child, with the code that it is to run."""
    import gc
    import importlib
    import os
    import signal
    import sys
    from multiprocessing.connection import Connection

    connection = Connection(int(sys.argv[1]))
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    while True:
        try:
            words, environment, folder, outputs, timeout = connection.recv()
        except EOFError:
            os._exit(0)
        if (child := os.fork()) == 0:
            break
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    connection.close()
    signal.alarm(timeout)
    for descriptor, path in enumerate(outputs, 1):
        with open(path, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if words[0] == "-c":
        source, name, home, sys.argv = words[1], "<string>", "", ["-c", *words[2:]]
    else:
        with open(name := words[0]) as file:
            source, home, sys.argv = file.read(), os.path.dirname(name), words
    globals().update(__file__=name, __doc__=None)
    sys.path[:1] = [home, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    return compile(source, name, "exec")


if __name__ == "__main__":
    exec(globals().pop("serve")())
