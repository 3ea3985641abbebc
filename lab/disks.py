"""The nodes' disks: wiping one, and the ext4 images on which a power cut drops unsynced data.

Docker mounts an image's loop device while its node runs, so every start replays the journal as a
boot would. Attaching, cutting and detaching each take a short-lived container with privileges.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from docker import DockerClient
from docker.errors import NotFound
from requests import RequestException

from lab.engine import LABEL
from lab.errors import LabError
from lab.files import DATA_DIR
from lab.host import Host, wait_until
from lab.images import ensure_image

_MADE_WITH = f"{LABEL}.made-with"
_TIMEOUT_S = 120
_UNMOUNT_TIMEOUT_S = 30
_PROGRAM = ("python", "-m", "lab.inside.disks")
# All that the work needs. Docker's --privileged grants far more, and not every engine can.
_PRIVILEGES: dict[str, Any] = {
    "cap_add": ["SYS_ADMIN"],
    "devices": ["/dev/loop-control"],
    "device_cgroup_rules": ["b 7:* rwm"],  # loop devices
}


def create(docker: DockerClient, lab: str, image: str, node_names: Sequence[str]) -> None:
    """Creates each node's volume. If it fails halfway, `remove` still finds every device."""
    docker.volumes.create(f"{lab}-disks", labels={LABEL: lab, _MADE_WITH: image})
    names = [f"{lab}-{node}" for node in node_names]
    devices = _privileged(docker, lab, image, "attach", names).split()
    for name, device in zip(names, devices, strict=True):
        options = {"type": "ext4", "device": device}
        docker.volumes.create(name, driver_opts=options, labels={LABEL: lab})


def remove(docker: DockerClient, lab: str) -> None:
    """Detaches the lab's loop devices, if it has any."""
    for volume in docker.volumes.list(filters={"label": [f"{LABEL}={lab}", _MADE_WITH]}):
        image = volume.attrs["Labels"][_MADE_WITH]
        if not docker.api.images(image):
            image = ensure_image(docker, say=print)
        # Where the engine refused the privileges, nothing was attached, and the lab must still go.
        if _run(docker, lab, image, [*_PROGRAM, "attached"], [f"{lab}-disks:/disks:ro"]):
            _privileged(docker, lab, image, "detach", [])


def cut(docker: DockerClient, lab: str, hosts: Sequence[Host]) -> None:
    """From now on nothing more reaches these hosts' disks. Freeze the hosts first."""
    names = [f"{lab}-{host.name}" for host in hosts]
    mounts = [f"{name}:/mnt/{name}:nocopy" for name in names]
    _privileged(docker, lab, _image_of(hosts[0]), "cut", names, mounts)


def wait_unmounted(docker: DockerClient, lab: str, node: str, witness: Host) -> None:
    """A mount that survived anywhere would hand the node its old page cache."""
    mounted = f"/sys/fs/ext4/{_device(docker, lab, node)}"
    wait_until(
        lambda: witness.succeeds(f"test -d /sys/fs/ext4 && ! test -e {mounted}"),
        _UNMOUNT_TIMEOUT_S,
        f"{node}'s disk was not unmounted",
    )


def check_attached(docker: DockerClient, lab: str, node: str, witness: Host) -> None:
    """After the Docker host has restarted, the same device may hold somebody else's disk."""
    backing = f"/sys/block/{_device(docker, lab, node)}/loop/backing_file"
    if not witness.succeeds(f"grep -qF /{lab}-{node}.img {backing}"):
        raise LabError(f"{node}'s disk image is not seen to be attached: run `lab down`.")


def holds_wal(docker: DockerClient, lab: str, host: Host, position: int) -> bool:
    """Whether a stopped node's disk has the WAL just before this position."""
    command = ["python", "-m", "lab.inside.walpage", DATA_DIR, str(position - 1)]
    volumes = [f"{lab}-{host.name}:{PurePosixPath(DATA_DIR).parent}:nocopy"]
    return _run(docker, lab, _image_of(host), command, volumes).strip() == "True"


def wipe(docker: DockerClient, lab: str, host: Host) -> list[str]:
    """Empties a stopped node's volume, of whatever kind. Returns the names that are left."""
    command = ["sh", "-ec", "find /mnt -mindepth 1 -delete; ls -A /mnt"]
    volumes = [f"{lab}-{host.name}:/mnt:nocopy"]
    return _run(docker, lab, _image_of(host), command, volumes).split()


def _device(docker: DockerClient, lab: str, node: str) -> str:
    return PurePosixPath(docker.volumes.get(f"{lab}-{node}").attrs["Options"]["device"]).name


def _image_of(host: Host) -> str:
    return str(host.api.inspect_container(host.container.id)["Image"])


def _privileged(
    docker: DockerClient,
    lab: str,
    image: str,
    action: str,
    names: Sequence[str],
    mounts: Sequence[str] = (),
) -> str:
    volumes = [f"{lab}-disks:/disks", *mounts]
    return _run(docker, lab, image, [*_PROGRAM, action, *names], volumes, **_PRIVILEGES)


def _run(
    docker: DockerClient,
    lab: str,
    image: str,
    command: list[str],
    volumes: list[str],
    **options: Any,
) -> str:
    container = docker.containers.create(
        image,
        command,
        labels={LABEL: lab},
        network_mode="none",
        volumes=volumes,
        **options,
    )
    try:
        container.start()
        if container.wait(timeout=_TIMEOUT_S)["StatusCode"]:
            said = container.logs(stdout=False, tail=3).decode(errors="replace").strip()
            raise LabError(f"The work on the lab's disks failed: {said}")
        return container.logs(stderr=False).decode()
    except RequestException as error:  # Docker's refusals, and the timeout
        raise LabError(f"The work on the lab's disks failed: {error}") from error
    finally:
        with suppress(NotFound):
            container.remove(force=True)
