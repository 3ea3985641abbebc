"""Waits for a phase of this node's recovery, by its processes and files alone.

Usage: phase PHASE AFTER_SECONDS DATA_DIR

It prints `armed`, and AFTER_SECONDS into the phase `caught`, or `over` if the phase was shorter.
A phase can be shorter than it takes to inject a fault, so the processes that it caught stand still
until this program is stopped. If that takes too long, it lets them go and prints `escaped`.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_LIFETIME_S = 600
_HOLD_S = 5
_FILE_POLL_S = 0.002
_PROCESS_POLL_S = 0.01
_ONLY_ASKING = {"--version", "-V", "--help"}


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _processes(wanted: Callable[[str, set[str]], bool]) -> list[int]:
    """`wanted` gets a process's program and its arguments."""
    found = []
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit():
            program, *arguments = _read(folder / "cmdline").replace("\0", " ").split() or [""]
            if wanted(program.rpartition("/")[2], set(arguments)):
                found.append(int(folder.name))
    return found


def _rewinds(program: str, arguments: set[str]) -> bool:
    return program == "pg_rewind" and not arguments & _ONLY_ASKING


def _clones(program: str, arguments: set[str]) -> bool:
    restores = program == "pgbackrest" and bool(arguments & {"restore", "restore:local"})
    return (restores or program == "pg_basebackup") and not arguments & _ONLY_ASKING


def _replays(program: str, arguments: set[str]) -> bool:
    return program == "postgres:" and "startup" in arguments


def _wait(condition: Callable[[], object], period_s: float) -> None:
    while not condition():
        time.sleep(period_s)


def _catch(phase: str, after_s: float, data: Path) -> list[int]:
    """The processes that carry the phase out; none, if it is over."""
    worker = {"rewind": _rewinds, "clone": _clones}.get(phase, _replays)
    if phase == "promotion":
        asked, standby = data / "promote", data / "standby.signal"
        _wait(lambda: asked.exists() or not standby.exists(), _FILE_POLL_S)
    else:
        if phase == "inconsistent":
            _wait(lambda: "METHOD: pg_rewind" in _read(data / "backup_label"), _FILE_POLL_S)
        _wait(lambda: _processes(worker), _PROCESS_POLL_S)
    time.sleep(after_s)
    # A standby's status turns from "starting" to "ready" when it is consistent.
    if phase == "inconsistent" and "\nstarting" not in _read(data / "postmaster.pid"):
        return []
    return _processes(worker)


def _signal(pids: list[int], number: int) -> bool:
    """Whether any of them was still there."""
    reached = False
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            reached = True
    return reached


def main(phase: str, after_s: str, data: str) -> None:
    for ending in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(ending, lambda *_: sys.exit())
    signal.alarm(_LIFETIME_S)
    print("armed", flush=True)
    pids = _catch(phase, float(after_s), Path(data))
    try:
        if not _signal(pids, signal.SIGSTOP):
            print("over", flush=True)
            return
        print("caught", flush=True)
        time.sleep(_HOLD_S)
    finally:
        _signal(pids, signal.SIGCONT)
    print("escaped", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
