"""Runs PostgreSQL's programs and users' commands so that none outlives its caller."""

import asyncio
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ha.config.model import PostgresConfig
from ha.errors import HaError

# For work that grows with the database: a clone, a rewind, a recovery.
BULK_TIMEOUT_S = 48 * 3600.0
# For programs whose output is parsed.
ENGLISH = {"LC_ALL": "C", "TZ": "UTC", "PG_COLOR": "never"}

_LINES_KEPT = 200
_LINES_REPORTED = 6
_LINE_BYTES = 65536
_DEATH_TIMEOUT_S = 10.0

# These would redirect a child's connections, or let it speak to systemd in the agent's name.
_WITHHELD = re.compile(
    r"PATRONI_.*|NOTIFY_SOCKET|PG(HOST|HOSTADDR|PORT|USER|DATABASE|PASSWORD|SERVICE|OPTIONS)"
)

# Standard input is a pipe that only the agent holds open. However the agent dies, `read` returns
# and the whole process group is killed. PR_SET_PDEATHSIG would miss grandchildren, such as the
# process in which pg_basebackup streams WAL.
_TETHER = """
exec 3<&0 </dev/null
{ read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 &
(exec "$@" 3<&-)
status=$?
kill -KILL $!
wait $! 2>/dev/null
exit $status
"""


class PostgresError(HaError):
    """Something that was asked of PostgreSQL, its programs or its files did not happen."""


class ProgramFailed(PostgresError):
    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status


@contextmanager
def reporting(task: str) -> Iterator[None]:
    """Words an error of the operating system for the operator."""
    try:
        yield
    except OSError as error:
        raise PostgresError(f"cannot {task}: {error}") from error


def program(pg: PostgresConfig, name: str) -> str:
    name = pg.bin_names.get(name, name)
    return str(pg.bin_dir / name) if pg.bin_dir else name


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    return {**kept, **(extra or {})}


async def readable(descriptor: int) -> None:
    """Waits for input, or for the end of the process behind a pidfd. Any number may wait."""
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    own = os.dup(descriptor)  # the loop keeps one reader per descriptor
    loop.add_reader(own, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(own)
        os.close(own)


async def finish(work: Callable[..., object], *arguments: object) -> None:
    """Changes files in a thread. A cancel waits for it, so that nothing writes afterwards."""
    thread = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.gather(thread, return_exceptions=True)
        raise


async def run(
    command: Sequence[str],
    *,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
    check: bool = True,
    cwd: Path | None = None,
) -> str:
    """Returns the last lines of the command's output, both streams together.

    The command's process group dies on a timeout, on a cancel, and with the agent.
    """
    name = Path(command[0]).name
    lines: deque[str] = deque(maxlen=_LINES_KEPT)

    def take(line: str) -> None:
        lines.append(line)
        if on_line:
            on_line(line)

    with reporting(f"run {name}"):
        child = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "ha", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment(env),
            cwd=cwd,
            start_new_session=True,
        )
    try:
        await _supervise(child, take, timeout_s)
    except TimeoutError:
        raise PostgresError(f"{name} took over {timeout_s:g} s: {last_lines(lines)}") from None
    if child.returncode is None:
        raise PostgresError(f"{name} gave no exit status: {last_lines(lines)}")
    if check and child.returncode:
        status = child.returncode
        raise ProgramFailed(f"{name} failed with status {status}: {last_lines(lines)}", status)
    return "\n".join(lines)


def last_lines(lines: Sequence[str]) -> str:
    told = [line.strip() for line in lines if line.strip()]
    return " | ".join(told[-_LINES_REPORTED:]) or "no output"


async def _supervise(
    child: subprocess.Popen[bytes], take: Callable[[str], None], timeout_s: float
) -> None:
    assert child.stdin and child.stdout
    with child.stdin, child.stdout, os.fdopen(os.pidfd_open(child.pid), "rb", 0) as pidfd:
        output = asyncio.create_task(_read_lines(child.stdout.fileno(), take))
        try:
            async with asyncio.timeout(timeout_s):
                await readable(pidfd.fileno())
        finally:
            # The shell is not reaped yet, so its number still names this group and no other.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            # The pipe closes when the last process that could still write has gone.
            with suppress(TimeoutError):
                async with asyncio.timeout(_DEATH_TIMEOUT_S):
                    await output
                    await readable(pidfd.fileno())
            child.poll()


async def _read_lines(descriptor: int, take: Callable[[str], None]) -> None:
    rest = b""
    while True:
        await readable(descriptor)
        chunk = os.read(descriptor, _LINE_BYTES)
        *complete, rest = (rest + chunk).split(b"\n")
        if rest and (not chunk or len(rest) > _LINE_BYTES):
            complete.append(rest)
            rest = b""
        for line in complete:
            take(line.decode(errors="replace"))
        if not chunk:
            return
