"""What the programs in the containers share: the lab's settings and the way to report."""

import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

now = time.monotonic
LOOPBACK = "127.0.0.1"
TLS = Path("/etc/lab/tls")
_printing = threading.Lock()


def settings() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(Path("/etc/lab/lab.json").read_text())
    return found


def ticks(period_s: float) -> Iterator[None]:
    while True:
        began = now()
        yield
        time.sleep(max(0, began + period_s - now()))


def emit(kind: str, t: float, **fields: object) -> None:
    line = json.dumps({"kind": kind, "t": t, **fields}) + "\n"
    with _printing:
        os.write(1, line.encode())
