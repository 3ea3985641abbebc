"""The guard process: run as `python -I -S process.py SOCKET_NAME DATA_DIR`.

It holds one deadline, and at that moment ends PostgreSQL. The kernel covers for it: a timer
kills a guard that is late, and the death of an armed guard signals the postmaster.

This file imports only the standard library, and after start-up reads nothing but /proc, so that
a failing disk cannot hold it up.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import sys
import time

# The one message, both ways. A deadline of 0 means disarmed.
MESSAGE = struct.Struct("=QBdi")  # serial number, kind, deadline, the postmaster's or agent's pid
ARM, DISARM, HOLDING, FIRED, BUSY = range(5)

_TIMER_DELAY_S = 0.03
_QUIT_GRACE_S = 0.04  # from SIGQUIT to SIGKILL
_KILL_PATIENCE_S = 0.2
_SWEEP_STEP_S = 0.005
_TICK_S = 1.0
_FIRST_AGENT_S = 60.0
_TIMER_ABSTIME = 1
_SERVER_NAMES = (b"postgres", b"postmaster")
_TITLE = b"postgres: "

Process = tuple[int, int]  # pid and start time: a pid alone may pass to a stranger


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _is_own(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _stat(pid: int) -> tuple[Process, int, bytes] | None:
    """A living process with its parent's pid and its name."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123
            head, _, tail = file.read().rpartition(b") ")
    except OSError:  # `hidepid` hides this user's own processes of another group
        return ((pid, -1), 0, b"") if pid > 0 and _is_own(pid) else None
    fields = tail.split()
    if not fields or fields[0] in (b"Z", b"X"):
        return None
    return (pid, int(fields[19])), int(fields[1]), head.partition(b"(")[2]


def identify(pid: int) -> Process | None:
    stat = _stat(pid)
    return stat[0] if stat else None


def _is_alive(process: Process | None) -> bool:
    return process is not None and identify(process[0]) == process


def send_signal(process: Process | None, number: int) -> None:
    if process and _is_alive(process):
        try:  # noqa: SIM105
            os.kill(process[0], number)
        except (ProcessLookupError, PermissionError):
            pass


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end, as the kernel vouches for them."""
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    pid, uid, _ = layout.unpack(credentials)
    return pid, uid


def _command_line(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""


def _serves(pid: int, parent: int, name: bytes, data_dir: str) -> bool:
    """Recognises a backend whose postmaster is dead: they all work in the data directory."""
    try:
        # Behind a wrapper, such as Nix's, the name is like `.postgres-wrapped`.
        wrapped = b"postgres" in name and not name.endswith(_SERVER_NAMES)
        named = _command_line(pid).startswith(_TITLE) if wrapped else name.endswith(_SERVER_NAMES)
        return named and os.readlink(f"/proc/{pid}/cwd") == data_dir  # noqa: PTH115
    except PermissionError:  # it runs under another group
        return _is_own(pid) and _may_serve(pid, parent, data_dir)
    except OSError:
        return False


def _may_serve(pid: int, parent: int, data_dir: str) -> bool:
    """A postmaster names its directory. An orphaned backend could be any server's."""
    words = _command_line(pid).split(b"\0")
    stat = _stat(parent)
    orphaned = stat is None or not stat[2].endswith(_SERVER_NAMES)
    return os.fsencode(data_dir) in words or (orphaned and words[0].startswith(_TITLE))


def _find_family(known: set[Process], data_dir: str) -> set[Process]:
    """Those of `known` that live, the data directory's servers, and all their descendants."""
    children: dict[int, list[Process]] = {}
    queue = []
    for entry in os.listdir("/proc"):  # noqa: PTH208
        if entry.isdigit() and (stat := _stat(int(entry))):
            process, parent, name = stat
            children.setdefault(parent, []).append(process)
            if process in known or _serves(process[0], parent, name, data_dir):
                queue.append(process)
    for pid, _ in queue:
        queue.extend(children.pop(pid, ()))
    return set(queue)


def _sweep(family: set[Process], data_dir: str) -> None:
    began = _now()
    family = _find_family(family, data_dir)
    for process in family:
        send_signal(process, signal.SIGQUIT)
    while family and _now() < began + _QUIT_GRACE_S:
        time.sleep(_SWEEP_STEP_S)
        family = _find_family(family, data_dir)
    give_up = _now() + _KILL_PATIENCE_S  # one that is stuck in the kernel dies when it returns
    while family:
        for process in family:
            send_signal(process, signal.SIGKILL)
        if _now() > give_up:
            return
        time.sleep(_SWEEP_STEP_S)
        family = _find_family(family, data_dir)


class KillTimer:
    """A kernel timer that sends this process SIGKILL, which works even while it is stopped."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, 0).ljust(64, b"\0")  # struct sigevent
        self._check(self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._id)))

    def set(self, moment: float) -> None:
        """A moment of 0 cancels it."""
        setting = struct.pack("llll", 0, 0, *divmod(int(moment * 1e9), 10**9))  # struct itimerspec
        self._check(self._library.timer_settime(self._id, _TIMER_ABSTIME, setting, None))

    @staticmethod
    def _check(result: int) -> None:
        if result != 0:
            raise OSError(ctypes.get_errno(), "the kernel refused the guard's timer")


class Tripwire:
    """Two pipes whose closing, however this process dies, makes the kernel signal another.

    Closing one end notifies the other, and either may go first, so both are set. SIGCONT goes
    with SIGQUIT because a stopped postmaster would leave its sessions committing.
    """

    def __init__(self) -> None:
        self._ends: list[int] = []
        for number in (signal.SIGQUIT, signal.SIGCONT):
            for end in os.pipe():
                fcntl.fcntl(end, fcntl.F_SETSIG, number)
                self._ends.append(end)

    def aim(self, process: Process | None) -> None:
        """The kernel remembers the process itself, not its pid."""
        try:
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, process[0] if process else 0)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        except ProcessLookupError:
            self.aim(None)


class Fence:
    def __init__(self, data_dir: str) -> None:
        self.deadline = 0.0
        self.fired = False
        self._data_dir = data_dir
        self._postmaster: Process | None = None
        self._timer = KillTimer()
        self._tripwire = Tripwire()

    @property
    def running(self) -> bool:
        return bool(self.deadline) and not self.fired

    def arm(self, deadline: float, pid: int) -> None:
        self.fire_if_due()
        if self.fired:
            return
        self._follow(pid)
        self._timer.set(max(deadline, _now()) + _TIMER_DELAY_S)
        self.deadline = deadline
        self.fire_if_due()

    def disarm(self) -> None:
        self._timer.set(0)
        self._tripwire.aim(None)
        self.deadline, self.fired, self._postmaster = 0.0, False, None

    def fire_if_due(self) -> None:
        if not self.running or _now() < self.deadline:
            return
        self.fired = True
        send_signal(self._postmaster, signal.SIGQUIT)
        send_signal(self._postmaster, signal.SIGCONT)
        self._timer.set(0)  # it could only repeat those two signals, and would cut the sweep short
        _sweep({self._postmaster} if self._postmaster else set(), self._data_dir)

    def has_a_server(self) -> bool:
        return _is_alive(self._postmaster) or bool(_find_family(set(), self._data_dir))

    def _follow(self, pid: int) -> None:
        stat = _stat(pid)
        if stat is None or stat[0] == self._postmaster:
            return
        process, parent, name = stat
        reused = self._postmaster is not None and self._postmaster[0] == pid
        if not reused or _serves(pid, parent, name, self._data_dir):
            self._postmaster = process
            self._tripwire.aim(process)


class Server:
    """Serves one agent at a time, for as long as there is an agent or something to fence."""

    def __init__(self, name: str, fence: Fence) -> None:
        self._fence = fence
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + name)
        self._listener.listen()
        self._listener.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        self._agent: socket.socket | None = None
        self._agent_process: Process | None = None
        self._stay_until = _now() + _FIRST_AGENT_S

    def run(self) -> None:
        fence = self._fence
        while self._is_needed():
            wait = min(fence.deadline - _now(), _TICK_S) if fence.running else _TICK_S
            events = dict(self._poll.poll(max(wait, 0) * 1000))
            fence.fire_if_due()
            if self._agent and self._agent.fileno() in events:
                self._obey(self._agent)
            if self._listener.fileno() in events:
                self._accept()

    def _is_needed(self) -> bool:
        if self._agent or _now() < self._stay_until:
            return True
        return self._fence.running and self._fence.has_a_server()

    def _is_connected(self) -> bool:
        """Asks afresh: the guard may have been stopped since it last polled."""
        if self._agent is None:
            return False
        events = dict(self._poll.poll(0)).get(self._agent.fileno(), 0)
        return not events & select.POLLHUP

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.setblocking(False)
        pid, uid = peer_of(connection)
        if uid != os.geteuid():
            connection.close()
        elif self._is_connected() and self._agent_process and _is_alive(self._agent_process):
            self._send(connection, MESSAGE.pack(0, BUSY, 0, self._agent_process[0]))
            connection.close()
        else:
            self._drop_agent()
            self._agent, self._agent_process = connection, identify(pid)
            self._poll.register(connection, select.POLLIN)
            self._report(connection, 0)

    def _obey(self, agent: socket.socket) -> None:
        try:
            message = agent.recv(MESSAGE.size)
        except OSError:
            message = b""
        if len(message) < MESSAGE.size or not self._is_connected():
            self._drop_agent()  # what a departed agent asked for no longer counts
            return
        serial, kind, deadline, pid = MESSAGE.unpack_from(message)
        if kind == ARM:
            self._fence.arm(deadline, pid)
        elif kind == DISARM:
            self._fence.disarm()
        self._report(agent, serial)

    def _report(self, agent: socket.socket, serial: int) -> None:
        fence = self._fence
        reply = MESSAGE.pack(serial, FIRED if fence.fired else HOLDING, fence.deadline, 0)
        if not self._send(agent, reply):
            self._drop_agent()

    @staticmethod
    def _send(connection: socket.socket, message: bytes) -> bool:
        try:
            connection.send(message)
        except OSError:
            return False
        return True

    def _drop_agent(self) -> None:
        if self._agent:
            self._poll.unregister(self._agent)
            self._agent.close()
            self._agent = None
            # A postmaster that the agent has only just started may not be recognisable yet.
            self._stay_until = _now() + (_TICK_S if self._fence.running else 0)


def main(name: str, data_dir: str) -> None:
    if os.fork():
        os._exit(0)  # the guard is nobody's child, so no clean-up of the agent's can end it
    server = Server(name, Fence(data_dir))
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # closes the pipe that the agent waits on
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
