"""Starts, adopts, watches and stops the postmaster, without pg_ctl and its polling."""

import asyncio
import os
import re
import select
import signal
import subprocess
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from ha.config import COMMAND_LINE_PARAMETERS
from ha.config.model import PostgresConfig
from ha.postgres.conf import MAIN
from ha.postgres.datadir import Kind, fix_permissions, inspect, set_signal
from ha.postgres.files import read_file
from ha.postgres.processes import (
    Process,
    all_processes,
    descendants,
    gone,
    is_own,
    kill,
    locking_pid,
    send_all,
    server_processes,
)
from ha.postgres.programs import (
    PostgresError,
    environment,
    finish,
    program,
    readable,
    reporting,
)
from ha.postgres.segments import SEGMENT

# On the command line of the server that `initialize` runs for itself.
PRIVATE = "--cluster_name=ha-private"

# The shell becomes postgres, under the same pid, once it reads a line. At end of file it exits.
_HOLD = 'read -r _ && exec "$@" </dev/null'
_SOCKET_DIRECTORIES = "/var/run/postgresql,/tmp"  # builds differ in their default
_IMMEDIATE_GRACE_S = 1.0
_LOGGER_GRACE_S = 0.05
# "user database host(port) activity". A WAL sender's title begins with "walsender".
_CLIENT = re.compile(r"(?!walsender ).+ (\[local\]|\S+\(\d+\))( |$)")
_PINNED = "--recovery_target_timeline="


class Postmaster:
    def __init__(
        self, pg: PostgresConfig, process: Process, child: subprocess.Popen[bytes] | None = None
    ) -> None:
        self.pid = process.pid
        self._pg = pg
        self._process = process
        self._child = child
        self._pidfd = os.pidfd_open(process.pid)
        weakref.finalize(self, os.close, self._pidfd)

    @staticmethod
    def find(pg: PostgresConfig, *, private: bool = False) -> "Postmaster | None":
        """The running postmaster of this data directory, whoever started it."""
        try:
            candidates = [Process.read(locking_pid(pg))]
        except PostgresError:  # a lock file that cannot be read does not say that none runs
            candidates = list(server_processes(pg))
        for process in candidates:
            title = process.title if process and process.serves(pg) else "postgres: "
            if process and not title.startswith("postgres: ") and (PRIVATE in title) == private:
                break
        else:
            return None
        try:
            found = Postmaster(pg, process)
        except ProcessLookupError:
            return None
        return found if process.alive else None

    @staticmethod
    async def launch(
        pg: PostgresConfig,
        *,
        standby: bool,
        before_exec: Callable[[int], Awaitable[None]] | None = None,
        timeline: int | None = None,
    ) -> "Postmaster":
        """Starts a server that outlives the agent, and does not wait for it to be ready.

        `before_exec` gets the pid first. If it raises, or the agent dies, postgres never runs.
        With a `timeline`, recovery follows no later one.
        """
        contents = await asyncio.to_thread(inspect, pg)
        if contents.kind is not Kind.READY:
            raise PostgresError(f"cannot start: {contents.detail or f'{pg.data_dir} is empty'}")
        if running := await asyncio.to_thread(Postmaster.find, pg):
            raise PostgresError(f"PostgreSQL already runs in {pg.data_dir} (pid {running.pid})")
        await kill_leftovers(pg)
        command = server_command(pg, contents.minimums if standby else {})
        command += [f"{_PINNED}{timeline}"] if timeline else []
        with reporting("start postgres"):
            await finish(fix_permissions, pg)
            env = environment(await asyncio.to_thread(stale_lock_environment, pg))
            child = subprocess.Popen(
                ["/bin/sh", "-c", _HOLD, "ha", *command],
                bufsize=0,
                stdin=subprocess.PIPE,
                env=env,
                start_new_session=True,
            )
        assert child.stdin
        with child.stdin:
            if not (process := Process.read(child.pid)):
                raise PostgresError("the process that was to become postgres died")
            postmaster = Postmaster(pg, process, child)
            if before_exec:
                await before_exec(child.pid)
            # Only now: a launch that is called off must leave a standby a standby.
            await finish(set_signal, pg, "standby.signal" if standby else None)
            with reporting("start postgres"):
                child.stdin.write(b"\n")
        return postmaster

    @property
    def alive(self) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        if not poller.poll(0):
            return True
        if self._child:
            self._child.poll()
        return False

    async def exited(self) -> None:
        """Returns when the postmaster is dead. Its backends may not be: see `kill_leftovers`."""
        while self.alive:
            await readable(self._pidfd)

    def reload(self) -> None:
        """Does nothing before postgres handles SIGHUP, which would kill it until then."""
        if self._process.handles(signal.SIGHUP):
            self._send(signal.SIGHUP)

    async def stop(self, mode: Literal["fast", "immediate"], grace: float) -> None:
        """Returns when the postmaster and every descendant are gone.

        `mode` gets `grace` seconds. After a fast shutdown, an immediate one gets up to a second
        more. Then comes SIGKILL.
        """
        steps = [(signal.SIGQUIT, grace)]
        if mode == "fast":
            steps = [(signal.SIGINT, grace), (signal.SIGQUIT, min(grace, _IMMEDIATE_GRACE_S))]
        family: list[Process] = []
        for number, wait_s in steps:
            self._send(number)
            self._send(signal.SIGCONT)
            family += await asyncio.to_thread(self._wake_descendants)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exited(), wait_s)
            if not self.alive:
                break
        else:
            family += await asyncio.to_thread(self._descendants)
            await kill([self._process], self._pg.pg_ctl_timeout)
            await self.exited()
        await _kill_orphans(self._pg, family)

    def fence(self) -> None:
        """Begins an immediate shutdown. A starved postmaster would be slow to pass that on."""
        self._send(signal.SIGQUIT)
        self._process.send_to_children(signal.SIGQUIT)

    def promote(self) -> None:
        """As pg_ctl does it, which works even where no session can be had."""
        with reporting(f"write to {self._pg.data_dir}"):
            (self._pg.data_dir / "promote").touch()
        self._send(signal.SIGUSR1)

    def status(self) -> str:
        """Its own word: "starting", "ready" or "stopping"; empty if it has not said."""
        with suppress(OSError):
            lock = (read_file(self._pg.data_dir / "postmaster.pid") or "").split()
            if self.alive and lock[:1] == [str(self.pid)]:
                return lock[-1]
        return ""

    def replay_sleeps(self) -> bool:
        """Whether the startup process is waiting for WAL that no receiver will bring."""
        with suppress(psutil.NoSuchProcess):
            replay = [psutil.Process(pid) for pid in self._titled("startup")]
            asleep = any(p.status() == psutil.STATUS_SLEEPING and not p.children() for p in replay)
            return asleep and not self._titled("walreceiver")
        return False

    def kill_restore_command(self) -> None:
        """Recovery takes this as fatal, so the server stops."""
        send_all(self._commands_of("startup"), signal.SIGKILL)

    def pinned(self) -> bool:
        return _PINNED in self._process.title

    def children(self) -> int:
        return len(self._descendants())

    def sends_wal(self) -> bool:
        return bool(self._titled("walsender"))

    def replayed_segment(self) -> str | None:
        """The segment that recovery reads or waits for, unless `update_process_title` is off."""
        found = SEGMENT.search(" ".join(self._titled("startup").values()))
        return found[0] if found else None

    def archiver_runs(self) -> bool:
        return bool(self._titled("archiver"))

    def runs_command(self, kind: str) -> bool:
        """Whether the "archiver" or the "startup" process is waiting for the user's command."""
        return bool(self._commands_of(kind))

    def _commands_of(self, kind: str) -> list[Process]:
        parents = [process for pid in self._titled(kind) if (process := Process.read(pid))]
        return descendants(parents, all_processes())

    def _titled(self, kind: str) -> dict[int, str]:
        return {
            pid: title
            for pid, title in self._titles().items()
            if title.partition(" ")[0] == kind and not _CLIENT.match(title)
        }

    def _titles(self) -> dict[int, str]:
        cluster = self._pg.parameters.get("cluster_name", "")
        # PostgreSQL may have been started under another cluster_name, or shown it altered.
        prefix = re.compile(rf"postgres: ({re.escape(cluster)}: |\S+: )?")
        titles = {p.pid: p.title for p in self._descendants() if p.parent == self.pid}
        matches = {pid: prefix.match(title) for pid, title in titles.items()}
        return {pid: match.string[match.end() :] for pid, match in matches.items() if match}

    def _send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def _descendants(self) -> list[Process]:
        return descendants([self._process], all_processes()) if self.alive else []

    def _wake_descendants(self) -> list[Process]:
        family = self._descendants()
        send_all(family, signal.SIGCONT)
        return family


async def kill_leftovers(pg: PostgresConfig) -> None:
    """Kills backends that outlived their postmaster. Does nothing while a postmaster runs."""
    await _kill_orphans(pg, [])


async def _kill_orphans(pg: PostgresConfig, known: list[Process]) -> None:
    def survey() -> tuple[list[Process], list[Process]]:
        found = [] if Postmaster.find(pg) else server_processes(pg)
        orphans = [process for process in {*found, *known} if process.alive]
        return orphans, [process for process in orphans if process.title.endswith(": logger")]

    while True:
        orphans, loggers = await asyncio.to_thread(survey)
        if not orphans:
            return
        await kill([process for process in orphans if process not in loggers], pg.pg_ctl_timeout)
        # The log collector leaves by itself, once it has written why the server stopped.
        if not await gone(loggers, _LOGGER_GRACE_S):
            await kill(loggers, pg.pg_ctl_timeout)


def server_command(pg: PostgresConfig, minimums: Mapping[str, int], *first: str) -> list[str]:
    """On the command line, these settings are out of ALTER SYSTEM's reach."""
    values = {
        name: pg.parameters[name] for name in COMMAND_LINE_PARAMETERS if name in pg.parameters
    }
    for name, minimum in minimums.items():
        values[name] = str(max(int(values.get(name, 0)), minimum))
    return [
        program(pg, "postgres"),
        *first,
        "-D",
        str(pg.data_dir),
        f"--config-file={pg.config_dir / MAIN}",
        *(f"--{name}={value}" for name, value in values.items()),
    ]


def stale_lock_environment(pg: PostgresConfig) -> dict[str, str]:
    """Lets postgres past lock files whose pid is now a zombie's or another program's.

    Deleting the files would also lose its check that no backend holds the old shared memory.
    """
    _remove_blank_locks(pg)
    for pid in (locking_pid(pg, single_user=True), _socket_locking_pid(pg)):
        if pid and is_own(pid):
            holder = Process.read(pid)
            return {} if holder and holder.serves(pg) else {"PG_GRANDPARENT_PID": str(pid)}
    return {}


def _remove_blank_locks(pg: PostgresConfig) -> None:
    """A crash between creating and writing one leaves a file that postgres never gets past."""
    for lock in (pg.data_dir / "postmaster.pid", *_socket_locks(pg)):
        with suppress(OSError):  # postgres then says what is wrong with it
            if not lock.read_bytes().strip(b"\0") and not server_processes(pg):
                lock.unlink()


def _socket_locks(pg: PostgresConfig) -> list[Path]:
    listed = pg.parameters.get("unix_socket_directories", _SOCKET_DIRECTORIES).split(",")
    name = f".s.PGSQL.{pg.port}.lock"
    return [pg.data_dir / directory.strip().strip('"') / name for directory in listed]


def _socket_locking_pid(pg: PostgresConfig) -> int:
    """A rewind removes postmaster.pid, but not the socket's lock file that a crash left."""
    for lock in _socket_locks(pg):
        with suppress(OSError, ValueError):
            pid, data_dir = lock.read_text().splitlines()[:2]
            if pg.data_dir.samefile(data_dir):
                return int(pid)
    return 0
