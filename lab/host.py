"""One container of a lab cluster, reached through the Docker API alone."""

import io
import shlex
import tarfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from docker.errors import APIError
from docker.models.containers import Container

from lab.errors import LabError

_POSTGRES_UID = 999
# For the lab's own sessions: an agent may keep clients out with a library that cannot be loaded.
ADMITTED = {"PGOPTIONS": "-c local_preload_libraries="}
PSQL = ("psql", "-h", "/run/postgresql", "-XAtq", "-v", "ON_ERROR_STOP=1")


def comes_true(condition: Callable[[], object], timeout_s: float, poll_s: float = 0.02) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(poll_s)
    return True


def wait_until(condition: Callable[[], object], timeout_s: float, failure: str) -> None:
    if not comes_true(condition, timeout_s):
        raise LabError(f"{failure} within {timeout_s:g} s.")


def lines_of(chunks: Iterable[bytes]) -> Iterator[str]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)


class CommandFailed(LabError):
    pass


class Host:
    def __init__(self, name: str, address: str, container: Container) -> None:
        self.name = name
        self.address = address
        self.container = container

    @property
    def api(self) -> Any:
        assert self.container.client
        return self.container.client.api

    @property
    def status(self) -> str:
        """Docker's word: "running", "paused" or "exited"."""
        return str(self.api.inspect_container(self.container.id)["State"]["Status"])

    def pause(self) -> None:
        """On a busy host, cgroup v1's freezer can give up, and then thaws the container again."""

        def paused() -> bool:
            try:
                self.container.pause()
            except APIError as error:
                if "unable to freeze" not in str(error):
                    raise
                return False
            return True

        wait_until(paused, 15, f"Docker could not freeze {self.name}")

    def run(
        self,
        *command: str,
        user: str = "root",
        timeout_s: float = 50,
        env: Mapping[str, str] | None = None,
    ) -> str:
        """The command's standard output. Raises CommandFailed."""
        try:
            code, output = self.container.exec_run(
                ["timeout", "-k", "1", str(timeout_s), *command],
                user=user,
                environment=dict(env or {}),
                demux=True,
            )
        except APIError as error:
            raise CommandFailed(f"{self.name} runs no commands: {error.explanation}") from error
        out, errors = ((part or b"").decode(errors="replace").strip() for part in output)  # type: ignore[union-attr]
        if code:
            said = errors or out or shlex.join(command)[:200]
            raise CommandFailed(f"{command[0]} on {self.name} exited with {code}: {said}")
        return out

    def shell(self, script: str, *arguments: str) -> str:
        return self.run("sh", "-ec", script, "sh", *arguments)

    def succeeds(self, script: str) -> bool:
        with suppress(CommandFailed):
            self.shell(script)
            return True
        return False

    def sql(self, statement: str, timeout_s: float = 50) -> str:
        """Runs SQL as the superuser, and returns the rows as psql prints them unaligned."""
        return self.run(*PSQL, "-c", statement, user="postgres", timeout_s=timeout_s, env=ADMITTED)

    def put(self, files: Mapping[str, str]) -> None:
        """Writes files under /etc/lab."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, text in files.items():
                entry = tarfile.TarInfo(f"lab/{path}")
                entry.size = len(text.encode())
                if path.endswith(("postgres.key", "pgpass")):  # refused if others can read them
                    entry.uid, entry.mode = _POSTGRES_UID, 0o600
                tar.addfile(entry, io.BytesIO(text.encode()))
        self.container.put_archive("/etc", archive.getvalue())

    def spawn(
        self, command: Sequence[str], on_line: Callable[[str], None], user: str = "root"
    ) -> "Program":
        return Program(self, command, on_line, user)


class Program:
    """A command that goes on in a container, with its output read line by line."""

    def __init__(
        self, host: Host, command: Sequence[str], on_line: Callable[[str], None], user: str
    ) -> None:
        self.host = host
        wrapped = ["sh", "-c", 'echo $$; exec "$@"', "sh", *command]
        created = host.api.exec_create(host.container.id, wrapped, user=user)
        self._stream = host.api.exec_start(created, stream=True)
        lines = lines_of(self._stream)
        self._pid = next(lines, "")
        self._reader = threading.Thread(target=self._read, args=[lines, on_line], daemon=True)
        self._reader.start()

    def _read(self, lines: Iterator[str], on_line: Callable[[str], None]) -> None:
        with suppress(OSError):
            for line in lines:
                on_line(line)

    @property
    def running(self) -> bool:
        return self._reader.is_alive()

    def wait(self, condition: Callable[[], bool]) -> None:
        """Until the condition holds or the program has ended."""
        wait_until(lambda: condition() or not self.running, 30, "A program did not start")

    def signal(self, name: str) -> None:
        self.host.shell(f"kill -{name} {self._pid}")

    def stop(self) -> None:
        """Returns once its last line has been read."""
        if self.running:
            with suppress(CommandFailed):  # its container may be frozen, or going down
                self.signal("TERM")
                self._reader.join(10)
        with suppress(OSError):
            self._stream.close()
