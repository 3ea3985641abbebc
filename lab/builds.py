"""Reads another build of the agent from a commit or a wheel. Nothing of it runs on the host."""

import configparser
import io
import re
import subprocess
import tarfile
import tomllib
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lab.errors import LabError

_GIT_TIMEOUT_S = 60
_LARGEST_BYTES = 64 << 20
_ENTRY_POINTS = re.compile(r"pg_ha_lab-[^/]+\.dist-info/entry_points\.txt")
_ENTRY_POINT = re.compile(r"(ha(?:\.\w+)*):(\w+)", re.ASCII)


@dataclass(frozen=True)
class Build:
    files: dict[str, bytes]  # the package, by paths that begin with ha/
    module: str  # of the command `ha`
    function: str


def read(source: str) -> Build:
    is_wheel = source.endswith(".whl") or (source.isprintable() and _is_file(source))
    files, entry_point = _from_wheel(Path(source)) if is_wheel else _from_commit(source)
    command = _ENTRY_POINT.fullmatch(entry_point)
    if not command or "ha/__init__.py" not in files:
        raise LabError(f"{source} holds no package `ha` with a command of that name.")
    return Build(files, command[1], command[2])


def _is_file(source: str) -> bool:
    try:
        return Path(source).is_file()
    except OSError:  # too long for a file's name, for one
        return False


def _in_package(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return name.startswith("ha/") and not name.endswith("/") and ".." not in parts


def _from_wheel(path: Path) -> tuple[dict[str, bytes], str]:
    try:
        with zipfile.ZipFile(path) as wheel:
            if sum(entry.file_size for entry in wheel.infolist()) > _LARGEST_BYTES:
                raise LabError(f"{path} is too large for a wheel of pg-ha-lab.")
            names = wheel.namelist()
            listing = next(filter(_ENTRY_POINTS.fullmatch, names), None)
            if listing is None:
                raise LabError(f"{path} is not a wheel of pg-ha-lab.")
            points = configparser.ConfigParser(interpolation=None)
            points.read_string(wheel.read(listing).decode())
            files = {name: wheel.read(name) for name in names if _in_package(name)}
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, configparser.Error) as error:
        raise LabError(f"{path} is not a wheel of pg-ha-lab: {error}") from error
    return files, points.get("console_scripts", "ha", fallback="")


def _from_commit(name: str) -> tuple[dict[str, bytes], str]:
    if name.startswith("-") or not name.isprintable():
        raise LabError(f"{name!r} is neither a commit nor a wheel.")
    found = _git("rev-parse", "--show-toplevel")
    if found.returncode:
        raise LabError(f"Cannot look up the commit {name} in this directory: {_said(found)}")
    root = found.stdout.decode().removesuffix("\n")

    found = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    if found.returncode:
        shallow = _git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true"
        advice = " It is a shallow clone: run `git fetch --unshallow`." if shallow else ""
        raise LabError(f"The repository in {root} has no commit {name}.{advice}")

    commit = found.stdout.decode().strip()
    packed = _git("-C", root, "archive", "--format=tar", commit, "--", "ha", "pyproject.toml")
    if packed.returncode:
        raise LabError(f"The commit {name} holds no build of pg-ha-lab: {_said(packed)}")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        opened = {entry.name: archive.extractfile(entry) for entry in archive if entry.isfile()}
        files = {path: file.read() for path, file in opened.items() if file}
    try:
        entry_point = tomllib.loads(files["pyproject.toml"].decode())["project"]["scripts"]["ha"]
    except (KeyError, TypeError, ValueError):
        entry_point = ""
    return {path: files[path] for path in files if _in_package(path)}, str(entry_point)


def _git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            ["git", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
            check=False,
        )
    except FileNotFoundError as error:
        raise LabError("Looking up a commit needs git: install it, or give a wheel.") from error
    except subprocess.TimeoutExpired as error:
        raise LabError(f"git gave no answer within {_GIT_TIMEOUT_S} s.") from error


def _said(done: subprocess.CompletedProcess[bytes]) -> str:
    return done.stderr.decode(errors="replace").strip().partition("\n")[0]
