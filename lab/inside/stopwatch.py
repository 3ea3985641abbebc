"""Times the agent's commands and endpoints where they run, and prints each time as a figure.

Usage: stopwatch command REPEATS WORD... | stopwatch endpoints | stopwatch health RATE
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from itertools import takewhile
from statistics import median

from lab.inside.common import emit, now, settings
from lab.inside.rest import call

_PATHS = ("primary", "replica", "health", "liveness", "readiness", "patroni", "cluster", "history")
_CALLS = 50
_LONGEST_S = 600


def _milliseconds(work: Callable[[], object]) -> float:
    began = now()
    work()
    return 1000 * (now() - began)


def command(repeats: str, *words: str) -> None:
    def run() -> None:
        env = {**os.environ, "HA_CONFIG_FILE": "/etc/lab/node.yml"}
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=_LONGEST_S)
        if done.returncode not in (0, 4):  # 4 is a warning
            sys.exit(f"{' '.join(words)} failed: {done.stdout}{done.stderr}")

    took = median(_milliseconds(run) for _ in range(int(repeats)))
    emit(
        "figure", now(), name=" ".join(takewhile(str.isalpha, words)), value=round(took), unit="ms"
    )


def endpoints() -> None:
    for path in (*_PATHS, "config", "metrics"):

        def get(path: str = path) -> None:
            call("127.0.0.1", "GET", f"/{path}")

        took = median(_milliseconds(get) for _ in range(_CALLS))
        emit("figure", now(), name=f"GET /{path}", value=took, unit="ms")


def health(rate: str) -> None:
    """Until SIGTERM, each on a new connection, shared out among the nodes."""
    nodes, began = settings()["nodes"], now()
    period_s = len(nodes) / float(rate)
    answered: list[float] = []

    def check(node: str) -> None:
        while True:
            due = now() + period_s
            with suppress(OSError, HTTPException):
                answered.append(_milliseconds(lambda: call(node, "GET", "/primary", timeout_s=1)))
            time.sleep(max(0, due - now()))

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    for node in nodes:
        threading.Thread(target=check, args=[node], daemon=True).start()
    signal.sigtimedwait([signal.SIGTERM], _LONGEST_S)
    per_second = round(len(answered) / (now() - began))
    emit("figure", now(), name="Health checks answered", value=per_second, unit="a second")
    emit("figure", now(), name="Health check, median", value=median(answered), unit="ms")
    emit("figure", now(), name="Health check, slowest", value=max(answered), unit="ms")


if __name__ == "__main__":
    jobs: dict[str, Callable[..., None]] = {
        job.__name__: job for job in (command, endpoints, health)
    }
    jobs[sys.argv[1]](*sys.argv[2:])
