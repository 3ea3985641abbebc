"""Faults of the WAL archive, which a production stand's archive and restore commands act out."""

import io
import tarfile
from contextlib import suppress
from dataclasses import dataclass

from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults.base import Fault
from lab.host import CommandFailed, Host

_ORDER = "/run/lab/archive-fault"
_SEEN = f"{_ORDER}.seen"
_LONGEST_S = 10  # a call that is under way must end while the next fault is being proved
_PROBE = ("/opt/images/archive-get", "00000000.history", "/tmp/archive-probe")


@dataclass
class Archive(Fault):
    """For these nodes the archive is `slow` (by `seconds` a call), or it will `hang` or `fail`."""

    NAME = "archive"

    target: str = "nodes"
    mode: str = "hang"
    seconds: float = 2

    @property
    def _order(self) -> str:
        return f"slow {self.seconds:g}" if self.mode == "slow" else self.mode

    def aim(self, cluster: Cluster) -> None:
        super().aim(cluster)
        if not cluster.stand.production or set(self.hosts) - set(cluster.nodes):
            raise LabError("Only a production stand's nodes have an archive: use --production.")
        if self.mode not in ("slow", "hang", "fail"):
            raise LabError(f"The archive's mode is slow, hang or fail, not {self.mode!r}.")
        if not 0.01 <= self.seconds <= _LONGEST_S:
            raise LabError(f"A slow archive takes 0.01 to {_LONGEST_S} seconds a call.")

    def inject(self, cluster: Cluster, host: Host) -> None:
        _put(host, {_SEEN: "", _ORDER: f"{self._order}\n"})
        if cluster.present.role(host.name) == "primary":
            with suppress(CommandFailed):  # the proof notices if the archiver gets no work
                host.sql("SELECT pg_create_restore_point('lab'), pg_switch_wal()", timeout_s=5)

    def holds(self, cluster: Cluster, host: Host) -> bool:
        if host.status != "running":
            return _get(host, _ORDER).strip() == self._order
        if cluster.present.role(host.name) != "primary":  # a streaming standby calls nothing
            with suppress(CommandFailed):
                host.run(*_PROBE, user="postgres", timeout_s=0.3)
        return host.succeeds(f"test -s {_SEEN}")

    def heal(self, cluster: Cluster, host: Host) -> None:
        try:
            host.run("rm", "-f", _ORDER)
        except CommandFailed:  # Docker can write a file of a stopped host, but not delete one
            _put(host, {_ORDER: "slow 0\n"})


def _put(host: Host, files: dict[str, str]) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in files.items():
            entry = tarfile.TarInfo(path.removeprefix("/run/"))
            entry.size, entry.mode = len(text), 0o666
            tar.addfile(entry, io.BytesIO(text.encode()))
    host.container.put_archive("/run", archive.getvalue())


def _get(host: Host, path: str) -> str:
    packed = b"".join(host.container.get_archive(path)[0])
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        file = tar.extractfile(tar.getmembers()[0])
        return file.read().decode() if file else ""
