"""The sandbox's own side: a call and its reply are a line of JSON each, on the socket that is its standard input."""

import json
import resource
import signal
import socket
import sys
from importlib import import_module
from typing import Any


def _answer(module: str, name: str, needs: str, seconds: float, arguments: list[Any]) -> tuple[str, Any]:
    try:
        function = getattr(import_module(module), name)
        if needs:
            import_module(needs)
        # Nothing handles its signal, so it ends the process even in the middle of compiled code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        return "result", function(*arguments)
    except MemoryError:
        return "memory", None
    except ModuleNotFoundError as error:
        return "error", f"needs {error.name}; install Tuneyard's `worker` or `service` extra"
    except Exception as error:
        return "error", f"failed with {type(error).__name__}: {str(error)[:200]}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    channel = socket.socket(fileno=0)
    for line in channel.makefile("rb"):
        channel.sendall(json.dumps(_answer(*json.loads(line))).encode() + b"\n")


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
