"""The agent's side of the guard."""

import asyncio
import hashlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ha.errors import HaError
from ha.guard import process
from ha.guard.process import ARM, BUSY, DISARM, FIRED, MESSAGE

_ATTACH_TIMEOUT_S = 15.0
_ATTACH_PAUSE_S = 0.02
_CLOSE_TIMEOUT_S = 2.0
_LATEST_DEADLINE = 2.0**40


class GuardError(HaError):
    """The guard did not confirm. After a timeout it may still carry out the request."""


@dataclass(frozen=True, slots=True)
class GuardState:
    deadline: float | None  # None: disarmed
    fired: bool


class Guard:
    """A connection to the guard process of one data directory. Requests keep their order."""

    def __init__(
        self, connection: socket.socket, state: GuardState, on_lost: Callable[[], None]
    ) -> None:
        self.state = state  # the last one confirmed
        self.pid = process.peer_of(connection)[0]
        self._process = process.identify(self.pid)
        self._connection = connection
        self._connected = True
        self._on_lost = on_lost
        self._serial = 0
        self._waiting: dict[int, asyncio.Future[GuardState | None]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection, self._receive)

    @classmethod
    async def attach(cls, data_dir: Path, on_lost: Callable[[], None]) -> Self:
        """Connects to the running guard, or starts one.

        `on_lost` is called once if the guard dies or the connection breaks, but not after
        `close` or `abandon`.
        """
        data_dir = data_dir.resolve()
        name = _socket_name(data_dir)
        try:
            async with asyncio.timeout(_ATTACH_TIMEOUT_S):
                while True:
                    try:
                        connection, state = await _connect(name, data_dir)
                    except ConnectionRefusedError:
                        await _spawn(name, data_dir)
                    except ConnectionError:  # that guard was on its way out
                        await asyncio.sleep(_ATTACH_PAUSE_S)
                    else:
                        return cls(connection, state, on_lost)
        except TimeoutError:
            raise GuardError(f"the guard of {data_dir} does not answer") from None
        except OSError as error:
            raise GuardError(f"cannot reach the guard of {data_dir}: {error}") from error

    async def arm(self, deadline: float, postmaster_pid: int, timeout: float) -> GuardState:
        """Moves the moment of SIGQUIT, on `ha.clock`, and returns once the kernel backs it.

        Once a deadline has passed, the state is `fired` and stays as it is until `disarm`.
        A pid of 0, or of a dead process, leaves the guard aimed as it was.
        """
        if not deadline < _LATEST_DEADLINE:
            raise ValueError(f"{deadline} is not a deadline")
        # On the wire 0 means disarmed, and any other moment in the past does as well as it.
        deadline = max(deadline, sys.float_info.min)
        return await self._request(ARM, deadline, postmaster_pid, timeout)

    async def disarm(self, timeout: float) -> GuardState:
        """Forgets the deadline, and that it has fired."""
        return await self._request(DISARM, 0, 0, timeout)

    async def close(self) -> None:
        """Disarms the guard, which then exits. Does nothing if it is already lost."""
        try:
            if self._connected:
                await self.disarm(_CLOSE_TIMEOUT_S)
        finally:
            self._disconnect()

    def abandon(self) -> None:
        """Kills a guard that does not answer. If it is armed, the kernel stops PostgreSQL."""
        process.send_signal(self._process, signal.SIGKILL)
        self._disconnect()

    async def _request(self, kind: int, deadline: float, pid: int, timeout: float) -> GuardState:
        serial = self._serial = self._serial + 1
        try:
            self._connection.send(MESSAGE.pack(serial, kind, deadline, pid))
        except BlockingIOError:
            raise GuardError("the guard has stopped reading") from None
        except OSError as error:
            raise GuardError("the guard is gone") from error
        reply: asyncio.Future[GuardState | None] = self._loop.create_future()
        self._waiting[serial] = reply
        try:
            await asyncio.wait([reply], timeout=timeout)
        finally:
            del self._waiting[serial]
        if not reply.done():
            raise GuardError(f"the guard did not answer in {timeout:.3g} s")
        if (state := reply.result()) is None:
            raise GuardError("the guard is gone")
        return state

    def _receive(self) -> None:
        try:
            message = self._connection.recv(MESSAGE.size)
        except OSError:
            message = b""
        if not message:
            self._disconnect()
            self._on_lost()
            return
        self.state = _state(message)
        if reply := self._waiting.get(MESSAGE.unpack_from(message)[0]):
            reply.set_result(self.state)

    def _disconnect(self) -> None:
        if self._connected:
            self._connected = False
            self._loop.remove_reader(self._connection)
            self._connection.close()
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_result(None)


def _socket_name(data_dir: Path) -> str:
    # Containers on the host's network share abstract sockets, and often the directory's name.
    pid_namespace = Path("/proc/self/ns/pid").readlink()
    return "ha-guard-" + hashlib.sha256(bytes(pid_namespace) + bytes(data_dir)).hexdigest()[:32]


def _state(message: bytes) -> GuardState:
    _, kind, deadline, _ = MESSAGE.unpack_from(message)
    return GuardState(deadline or None, kind == FIRED)


async def _connect(name: str, data_dir: Path) -> tuple[socket.socket, GuardState]:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        connection.connect("\0" + name)
        pid, uid = process.peer_of(connection)
        if uid != os.geteuid():
            raise GuardError(f"the guard of {data_dir} (pid {pid}) belongs to another user, {uid}")
        process.send_signal(process.identify(pid), signal.SIGCONT)  # in case it was left stopped
        greeting = await asyncio.get_running_loop().sock_recv(connection, MESSAGE.size)
        if not greeting:
            raise ConnectionResetError
        _, kind, _, agent_pid = MESSAGE.unpack_from(greeting)
        if kind == BUSY:
            raise GuardError(f"another agent (pid {agent_pid}) already manages {data_dir}")
    except BaseException:
        connection.close()
        raise
    return connection, _state(greeting)


async def _spawn(name: str, data_dir: Path) -> None:
    """Returns when a guard is listening."""
    launcher = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", process.__file__, name, data_dir),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        cwd="/",
        start_new_session=True,
    )
    _, output = await launcher.communicate()
    complaint = output.decode(errors="replace").strip()
    # If the name is taken, another agent has just started a guard, and that one will decide.
    if complaint and "Address already in use" not in complaint:
        raise GuardError(f"the guard did not start: {complaint.splitlines()[-1]}")
