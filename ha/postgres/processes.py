"""Finds and kills a server's processes through /proc, with no help from the server."""

import asyncio
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from signal import SIGKILL

from ha.config.model import PostgresConfig
from ha.postgres.files import read_file
from ha.postgres.programs import PostgresError, program, reporting

_POLL_S = 0.002
_COMMAND_LENGTH = 15  # the kernel keeps no more of a program's name
_HIDDEN = -1


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int
    command: str
    start_ticks: int  # since boot: tells this process from a later one with its pid

    @staticmethod
    def read(pid: int) -> "Process | None":
        """None for a process that has ended, reaped or not."""
        head, _, tail = _proc(pid, "stat").rpartition(") ")
        fields = tail.split()
        if not fields:  # `hidepid` hides this user's own processes of another group
            return Process(pid, 0, "", _HIDDEN) if pid > 0 and is_own(pid) else None
        if fields[0] in "ZX":
            return None
        return Process(pid, int(fields[1]), head.partition("(")[2], int(fields[19]))

    @property
    def alive(self) -> bool:
        now = Process.read(self.pid)
        return now is not None and now.start_ticks == self.start_ticks

    @property
    def title(self) -> str:
        return _proc(self.pid, "cmdline").replace("\0", " ").strip()

    def handles(self, number: int) -> bool:
        """Whether the signal is caught or held back, and so would not simply end the process."""
        masks = re.findall(r"Sig(?:Cgt|Blk):\s*(\w+)", _proc(self.pid, "status"))
        return not masks or any(int(mask, 16) >> (number - 1) & 1 for mask in masks)

    def send(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def send_to_children(self, number: int) -> None:
        """At once, with no search of /proc. Each child of a postmaster leads a process group."""
        with suppress(OSError):  # not every kernel has this list
            listed = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_bytes()
            for child in listed.split() if self.alive else ():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(int(child), number)

    def serves(self, pg: PostgresConfig) -> bool:
        """Every process of a server works in its data directory. True also if it may."""
        if self.start_ticks == _HIDDEN:
            return self.pid == locking_pid(pg)
        if not self._is_postgres(pg):
            return "postgres" in self.command and self._serves_under_another_name(pg)
        try:
            return pg.data_dir.samefile(f"/proc/{self.pid}/cwd")
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return False
        except OSError:  # it runs under another group, or the disk fails
            return is_own(self.pid) and self._may_serve(pg)

    def _is_postgres(self, pg: PostgresConfig) -> bool:
        own_name = Path(program(pg, "postgres")).name[:_COMMAND_LENGTH]
        return self.command in (own_name, "postgres", "postmaster")

    def _serves_under_another_name(self, pg: PostgresConfig) -> bool:
        """A wrapper, such as Nix's, runs the real program under a name like `.postgres-wrapped`."""
        try:
            if not pg.data_dir.samefile(f"/proc/{self.pid}/cwd"):
                return False
            if self.title.startswith("postgres: "):
                return True
            # A program that merely inherited the pid has no System V shared memory.
            maps = Path(f"/proc/{self.pid}/maps")
            return b" /SYSV" in maps.read_bytes() and self.pid == locking_pid(pg)
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return False
        except OSError:
            return is_own(self.pid) and self.pid == locking_pid(pg)

    def _may_serve(self, pg: PostgresConfig) -> bool:
        """Only what shows that it is another directory's speaks against it."""
        words = _proc(self.pid, "cmdline").split("\0")
        if words[0].startswith("postgres: "):
            parent = Process.read(self.parent)
            return parent is None or not parent._is_postgres(pg) or parent.serves(pg)
        named = [Path(word) for flag, word in pairwise(words) if flag == "-D"]
        if named and named[-1].is_absolute():
            return named[-1].resolve() == pg.data_dir.resolve()
        return self.pid == locking_pid(pg)


def locking_pid(pg: PostgresConfig, *, single_user: bool = False) -> int:
    """0 if there is none. A single-user server writes its pid negated, and is no postmaster."""
    with reporting(f"read {pg.data_dir}"):
        first = (read_file(pg.data_dir / "postmaster.pid") or "").partition("\n")[0]
    first = first.removeprefix("-") if single_user else first
    return int(first) if re.fullmatch("[0-9]{1,9}", first) else 0


def is_own(pid: int) -> bool:
    """Whether the process exists and is this user's, as every server of the data directory is."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _proc(pid: int, name: str) -> str:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.fsdecode(os.read(descriptor, 8192))
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def all_processes() -> list[Process]:
    with os.scandir("/proc") as found:
        read = [Process.read(int(entry.name)) for entry in found if entry.name.isdigit()]
    return [process for process in read if process]


def descendants(roots: Iterable[Process], among: list[Process]) -> list[Process]:
    parents = {root.pid for root in roots}
    children = [p for p in among if p.parent in parents and p.pid not in parents]
    return children + descendants(children, among) if children else []


def server_processes(pg: PostgresConfig) -> list[Process]:
    """The server's processes, orphans included, and the commands that they run."""
    everything = all_processes()
    own = [process for process in everything if process.serves(pg)]
    return own + descendants(own, everything)


def require_stopped(pg: PostgresConfig) -> None:
    if running := server_processes(pg):
        raise PostgresError(f"PostgreSQL still runs in {pg.data_dir} (pid {running[0].pid})")


async def gone(processes: list[Process], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    for process in processes:
        while process.alive:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_S)
    return True


def send_all(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        process.send(number)


async def kill(processes: list[Process], timeout_s: float) -> None:
    await asyncio.to_thread(send_all, processes, SIGKILL)
    if not await gone(processes, timeout_s):
        pids = ", ".join(str(process.pid) for process in processes if process.alive)
        raise PostgresError(f"processes {pids} outlived SIGKILL by {timeout_s:g} s: a hung disk?")
