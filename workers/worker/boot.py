"""The script that a local worker starts from. Its settings arrive as one line of JSON on standard input.

A fresh interpreter, because multiprocessing would import ComfyUI's main.py again. It loads the copy of the pack that
started it, whatever that folder is called and whichever other copy is installed.
"""

import os
import sys


def _main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]

    import json
    import runpy
    import signal
    import types

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the caller, which cancels the job
    settings = json.loads(sys.stdin.buffer.readline())
    root = os.path.dirname(os.path.dirname(here))
    file, package = os.path.join(root, "__init__.py"), types.ModuleType("splitreel")
    vars(package).update(__path__=[root], __file__=file, __version__=runpy.run_path(file)["__version__"])
    sys.modules["splitreel"] = package
    end_with(settings.pop("parent"))
    from splitreel.workers.worker.loop import serve_locally

    serve_locally(**settings)


def end_with(parent_id: int) -> None:
    import threading

    threading.Thread(target=_poll, args=(parent_id,), name="lifeline", daemon=True).start()


def _poll(parent_id: int) -> None:
    """Linux's parent-death signal would fire as soon as the starting *thread* ends."""
    import time

    import psutil

    try:
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    except psutil.NoSuchProcess:
        pass
    os._exit(0)


if __name__ == "__main__":
    _main()
