"""Reads pg_control through pg_controldata, and the backup_label that overrules it."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ha.config.model import PostgresConfig
from ha.postgres.files import read_file
from ha.postgres.lsn import parse_lsn
from ha.postgres.programs import ENGLISH, PostgresError, environment, last_lines, program, reporting

_TIMEOUT_S = 30
_SIZE = "[1-9][0-9]{3,9}"
_LABEL = re.compile(
    r"^START WAL LOCATION: (\S+) \(file ([0-9A-F]{8})\w+\)$.*^CHECKPOINT LOCATION: (\S+)$",
    re.MULTILINE | re.DOTALL,
)
# A standby must set these at least as high as its primary did.
_MINIMUMS = {
    "max_connections": "max_connections setting",
    "max_worker_processes": "max_worker_processes setting",
    "max_wal_senders": "max_wal_senders setting",
    "max_prepared_transactions": "max_prepared_xacts setting",
    "max_locks_per_transaction": "max_locks_per_xact setting",
}


@dataclass(frozen=True, slots=True)
class Control:
    system_id: str
    state: str
    checkpoint_lsn: int
    checkpoint_timeline: int
    redo_lsn: int
    next_xid: int  # with its epoch; of pg_control's own checkpoint, whatever a backup_label says
    recovery_lsn: int  # no page on disk of a standby is newer than this
    recovery_timeline: int
    segment_bytes: int
    page_bytes: int
    checksums: bool
    logs_hints: bool  # by wal_log_hints or by checksums
    minimums: Mapping[str, int]
    # A copy, or a rewound directory, whose pages may be newer than the WAL replayed so far.
    inconsistent: bool
    unstarted_copy: bool = False

    @property
    def timeline(self) -> int:
        return max(self.checkpoint_timeline, self.recovery_timeline)

    @property
    def clean(self) -> bool:
        return self.state in ("shut down", "shut down in recovery")


def read_control(pg: PostgresConfig) -> Control:
    # A running server may be writing the file just then, which shows as a bad checksum.
    for _ in range(3):
        output = _controldata(pg)
        if "warning" not in output.lower():
            break
    else:
        raise PostgresError(
            f"pg_control in {pg.data_dir} is damaged, or of another major version than "
            f"{program(pg, 'pg_controldata')}"
        )
    return _labelled(pg, parse_control(output))


def _labelled(pg: PostgresConfig, control: Control) -> Control:
    """Until a copy has been started, the checkpoint in its pg_control is the source's, or void."""
    path = pg.data_dir / "backup_label"
    with reporting(f"read {path}"):
        label = read_file(path)
    if label is None:
        return control
    if not (found := _LABEL.search(label)):
        raise PostgresError(f"{path} is damaged")
    return replace(
        control,
        redo_lsn=parse_lsn(found[1]),
        checkpoint_timeline=int(found[2], 16),
        checkpoint_lsn=parse_lsn(found[3]),
        inconsistent=True,
        unstarted_copy=True,
    )


def parse_control(output: str) -> Control:
    pairs = (line.partition(":") for line in output.splitlines())
    values = {name: value.strip() for name, _, value in pairs}

    def text(label: str, shape: str = ".+") -> str:
        if not re.fullmatch(shape, values.get(label, "")):
            raise PostgresError(f"pg_controldata gave no usable {label!r}")
        return values[label]

    def number(label: str, shape: str = "[0-9]{1,10}") -> int:
        return int(text(label, shape))

    checksums = text("Data page checksum version") != "0"
    epoch, xid = text("Latest checkpoint's NextXID", "[0-9]{1,10}:[0-9]{1,10}").split(":")
    return Control(
        system_id=text("Database system identifier", "[0-9]{10,20}"),
        state=text("Database cluster state"),
        checkpoint_lsn=parse_lsn(text("Latest checkpoint location")),
        checkpoint_timeline=number("Latest checkpoint's TimeLineID"),
        redo_lsn=parse_lsn(text("Latest checkpoint's REDO location")),
        next_xid=int(epoch) << 32 | int(xid),
        recovery_lsn=parse_lsn(text("Minimum recovery ending location")),
        recovery_timeline=number("Min recovery ending loc's timeline"),
        segment_bytes=number("Bytes per WAL segment", _SIZE),
        page_bytes=number("WAL block size", _SIZE),
        checksums=checksums,
        logs_hints=checksums or text("wal_log_hints setting") == "on",
        minimums={name: number(label) for name, label in _MINIMUMS.items()},
        inconsistent=parse_lsn(text("Backup start location")) != 0,
    )


def _controldata(pg: PostgresConfig) -> str:
    try:
        with reporting("run pg_controldata (is postgresql.bin_dir right?)"):
            return subprocess.check_output(
                [program(pg, "pg_controldata"), "-D", pg.data_dir],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                env=environment(ENGLISH),
                errors="replace",
                timeout=_TIMEOUT_S,
            )
    except subprocess.TimeoutExpired:
        raise PostgresError(f"pg_controldata took over {_TIMEOUT_S} s") from None
    except subprocess.CalledProcessError as error:
        told = last_lines(error.output.splitlines())
        raise PostgresError(f"pg_controldata failed: {told}") from None
