"""Measures an old primary's WAL past the fork, from its volume, before and after crash recovery.

Usage: divergence NODE TIMELINE FORK
"""

import re
import struct
import subprocess
import sys
import time
from pathlib import Path

from lab.inside.common import emit, now

_WATCH_S = 90
_SHUT_DOWN = 1
_CONTROL = struct.Struct("=16xi12xQ8xI")  # pg_control's state, checkpoint and its timeline


def _position(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def main(node: str, timeline: str, fork_text: str) -> None:
    data, fork = Path("/nodes", node, "data"), _position(fork_text)
    dump = subprocess.run(
        ["pg_waldump", "-p", data / "pg_wal", "-t", timeline, "-s", fork_text],
        capture_output=True,
        text=True,
        timeout=60,
    )
    records = re.findall(r"/ *(\d+), tx: +\d+, lsn: (\w+/\w+), .*?desc: (\w*)", dump.stdout)
    end = _position(records[-1][1]) + int(records[-1][0]) if records else fork
    found = {
        "node": node,
        "fork": fork,
        "bytes_before_recovery": end - fork,
        "commits": sum(kind == "COMMIT" for _, _, kind in records),
    }
    emit("divergence", now(), bytes_after_recovery=None, **found)

    # Between crash recovery and pg_rewind, pg_control shows a clean end on the old timeline.
    deadline = now() + _WATCH_S
    while now() < deadline:
        control = (data / "global/pg_control").read_bytes().ljust(_CONTROL.size, b"\0")
        state, checkpoint, its_timeline = _CONTROL.unpack_from(control)
        if state == _SHUT_DOWN and its_timeline == int(timeline) and checkpoint >= end:
            emit("divergence", now(), bytes_after_recovery=checkpoint - fork, **found)
            return
        time.sleep(0.01)


if __name__ == "__main__":
    main(*sys.argv[1:])
