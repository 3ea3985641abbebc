"""Restores the oldest backup to the latest timeline, as an operator would, and reports its rows.

Usage: restore LAST_SEGMENT SEGMENT_BYTES HISTORY IDS_QUERY, with the primary's last finished
segment and the text of its timeline's history file.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lab.inside.common import emit, now

ARCHIVING_S = 60
RESTORING_S = 900
_HOME = Path("/var/lib/postgresql")
_ARCHIVE = Path("/archive/archive")
_ARCHIVED = re.compile(r"([0-9A-F]{24})-[0-9a-f]{40}(?:\.\w+)?|([0-9A-F]{8}\.history)")
_SHOWN = 10
_SETTINGS = {
    "restore_command": "/opt/images/archive-get %f %p",
    "recovery_target_timeline": "latest",
    "hot_standby": "off",  # "ready" then means that recovery is over
    "max_prepared_transactions": "64",
    "listen_addresses": "",
    "archive_mode": "off",
    "fsync": "off",
    "log_checkpoints": "off",
}


class Unrestorable(Exception):
    """pgBackRest or PostgreSQL refused."""


def needed_files(first: str, last: str, segment_bytes: int, history: str) -> list[str]:
    """What recovery reads on its way from the segment `first` to the segment `last`."""
    per_log = 2**32 // segment_bytes

    def number(name: str) -> int:
        return int(name[8:16], 16) * per_log + int(name[16:], 16)

    ends = [
        (int(timeline), (int(high, 16) << 32 | int(low, 16)) // segment_bytes)
        for timeline, high, low in re.findall(r"^(\d+)\s+(\w+)/(\w+)", history, re.MULTILINE)
    ]
    final = int(last[:8], 16)
    # PostgreSQL looks for the latest timeline by counting up, and stops at the first gap.
    names = [f"{timeline:08X}.history" for timeline in range(int(first[:8], 16) + 1, final + 1)]
    for segment in range(number(first), number(last) + 1):
        # The segment in which a timeline ends is read from its successor.
        timeline = next((timeline for timeline, end in ends if segment < end), final)
        names.append(f"{timeline:08X}{segment // per_log:08X}{segment % per_log:08X}")
    return names


def _await_archive(needed: list[str]) -> list[str]:
    """What is still missing when the cluster has had its time."""
    deadline = now() + ARCHIVING_S
    while True:
        found = (_ARCHIVED.fullmatch(path.name) for path in _ARCHIVE.rglob("*"))
        archived = {match[1] or match[2] for match in found if match}
        missing = [name for name in needed if name not in archived]
        if not missing or now() > deadline:
            return missing
        time.sleep(0.5)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=RESTORING_S)
    if done.returncode:
        raise Unrestorable(" ".join((done.stderr or done.stdout).split())[:400])
    return done.stdout


def _clear() -> None:
    for name in ("data", "wal", "space"):
        if (_HOME / name).exists():
            shutil.rmtree(_HOME / name)


def _recover_and_read(scratch: Path, ids_query: str) -> dict[str, Any]:
    """The backup's own configuration is an agent's, so none of it is used."""
    data, log = _HOME / "data", scratch / "log"
    (data / "postgresql.auto.conf").write_text("")
    (data / "pg_hba.conf").write_text("local all all trust\n")
    settings = _SETTINGS | {"unix_socket_directories": str(scratch)}
    (data / "postgresql.conf").write_text("".join(f"{k} = '{v}'\n" for k, v in settings.items()))
    with log.open("w") as output:
        server = subprocess.Popen(["postgres", "-D", data], stdout=output, stderr=output)
    try:
        deadline = now() + RESTORING_S
        while "ready to accept connections" not in (said := log.read_text(errors="replace")):
            if server.poll() is not None:
                causes = re.findall(r"(?:FATAL|PANIC): +(.*)", log.read_text(errors="replace"))
                raise Unrestorable(causes[0] if causes else said[-400:])
            if now() > deadline:
                raise subprocess.TimeoutExpired("recovery", RESTORING_S)
            time.sleep(0.2)

        def ask(query: str) -> str:
            return _run("psql", "-h", str(scratch), "-XAtq", "-c", query).strip()

        return {
            "ids": json.loads(ask(ids_query)),
            "digest": ask("SELECT md5(lab_digests()::text)"),
            "poisoned": int(ask("SELECT lab_poisoned()")),
        }
    finally:
        server.send_signal(signal.SIGQUIT)
        server.wait(30)


def main(last: str, segment_bytes: str, history: str, ids_query: str) -> None:
    [stanza] = json.loads(_run("/opt/images/pgbackrest", "--output=json", "info"))
    oldest = stanza["backup"][0]
    needed = needed_files(oldest["archive"]["start"], last, int(segment_bytes), history)
    missing = _await_archive(needed)
    found = {"backup": oldest["label"], "missing": missing[:_SHOWN]}
    try:
        _clear()
        _run("/opt/images/pgbackrest", f"--set={oldest['label']}", "restore")
        with tempfile.TemporaryDirectory() as scratch:
            found |= {"outcome": "restored", **_recover_and_read(Path(scratch), ids_query)}
    except Unrestorable as error:
        found |= {"outcome": "failed", "detail": str(error)}
    except subprocess.TimeoutExpired:
        found |= {"outcome": "unknown", "detail": f"it took over {RESTORING_S} s"}
    finally:
        _clear()
    emit("restore", now(), **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
