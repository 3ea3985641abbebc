"""The only code of the lab that runs with privileges. It touches the images in /disks alone.

Usage: disks attach NAME...    makes the images, and prints the device of each
       disks cut NAME...       shuts down the file system at /mnt/NAME, with nothing flushed
       disks attached          prints the devices that may be the lab's; needs no privileges
       disks detach
"""

import fcntl
import os
import stat
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_IMAGES = Path("/disks")
_SIZE = 3 << 30
_MKFS = ["mkfs.ext4", "-q", "-m", "0", "-E", "root_owner=999:999,assume_storage_prezeroed=1"]
_LOOP_CTL_GET_FREE = 0x4C82
_EXT4_IOC_SHUTDOWN = 0x8004587D
_NOLOGFLUSH = 2
_ATTACH_TRIES = 10


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _node_of(name: str) -> Path:
    """A container's /dev has no loop devices of its own."""
    device = Path("/dev", name)
    if not device.exists():
        major, minor = Path(f"/sys/block/{name}/dev").read_text().split(":")
        os.mknod(device, stat.S_IFBLK | 0o600, os.makedev(int(major), int(minor)))
    return device


def _backed_by_its_name(image: Path) -> list[str]:
    names = []
    for file in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(FileNotFoundError):  # it was detached meanwhile
            if file.read_text().endswith(f"/{image.name}\n"):
                names.append(file.parents[1].name)
    return names


def _devices(image: Path) -> list[Path]:
    """losetup compares inodes, so a file of the same name elsewhere is never taken for ours."""
    for name in _backed_by_its_name(image):
        _node_of(name)
    found = _run("losetup", "--associated", image, "--noheadings", "--output", "NAME")
    return [Path(name) for name in found.split()]


def _free_device() -> Path:
    with Path("/dev/loop-control").open("rb") as control:
        return _node_of(f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}")


def attach(name: str) -> None:
    image = _IMAGES / f"{name}.img"
    with image.open("xb") as file:
        file.truncate(_SIZE)
    _run(*_MKFS, image)
    for _ in range(_ATTACH_TRIES):  # somebody else may take the free device first
        device = _free_device()
        if subprocess.run(["losetup", device, image], check=False).returncode == 0:
            print(device)
            return
    sys.exit(f"No loop device could be attached to {image.name}.")


def cut(name: str) -> None:
    mount = os.open(f"/mnt/{name}", os.O_RDONLY | os.O_DIRECTORY)
    ours = [device.stat().st_rdev for device in _devices(_IMAGES / f"{name}.img")]
    if os.fstat(mount).st_dev not in ours:
        sys.exit(f"The volume {name} is not on the lab's disk image, so it was left alone.")
    fcntl.ioctl(mount, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NOLOGFLUSH))


def attached() -> None:
    for image in _IMAGES.glob("*.img"):
        for name in _backed_by_its_name(image):
            print(name)


def detach() -> None:
    for image in _IMAGES.glob("*.img"):
        for device in _devices(image):
            _run("losetup", "--detach", device)


if __name__ == "__main__":
    action, *names = sys.argv[1:]
    if not names:
        {"attached": attached, "detach": detach}[action]()
    for name in names:
        {"attach": attach, "cut": cut}[action](name)
