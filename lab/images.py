"""Builds the image that every container of the lab runs.

It has two tiers: the runtime (programs and libraries, minutes to build) and our source on top
(seconds). Each is tagged with a hash of what went into it, so a tag that exists is up to date.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib import metadata, resources
from pathlib import Path

from docker import DockerClient
from docker.errors import APIError, NotFound

from lab import builds
from lab.bundled import images_dir
from lab.engine import LABEL
from lab.errors import LabError
from lab.stand import PATRONI

POSTGRES_VERSIONS = (15, 16, 17, 18)

_DISTRIBUTION = "pg-ha-lab"
_IMAGE_LABEL = f"{LABEL}.image"
_RUNTIME_REPOSITORY = f"{LABEL}-runtime"
_DEBIAN = "debian:trixie-slim"
_BOOTSTRAPPED_DEBIAN = f"{LABEL}-base:trixie"
_SOURCE_STAGE = "\nFROM runtime\n"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_BOOTSTRAP_TIMEOUT_S = 1800
# Another lab may be between two clusters, with no container to protect the image that it uses.
_KEEP_UNUSED = timedelta(hours=6)

Say = Callable[[str], None]
Files = dict[str, bytes]


def ensure_image(
    client: DockerClient, *, postgres: int = 17, patroni: str = PATRONI, ha_from: str = "", say: Say
) -> str:
    """Return the tag of the image for these versions and this source, building what is missing.

    `ha_from`, a commit or a wheel, adds that build of the agent beside the present one.
    """
    if postgres not in POSTGRES_VERSIONS:
        known = ", ".join(map(str, POSTGRES_VERSIONS))
        raise LabError(f"The lab has no PostgreSQL {postgres}: choose one of {known}.")
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){2}", patroni):
        raise LabError(f"{patroni!r} is not a Patroni release: give one such as {PATRONI}.")

    variant = f"pg{postgres}-patroni{patroni}"
    runtime_stages, source_stage = (images_dir() / "Dockerfile").read_text().split(_SOURCE_STAGE)
    runtime_files = {
        "Dockerfile": runtime_stages.encode(),
        "downloads/requirements.txt": "\n".join(_requirements()).encode(),
        "downloads/slow-disk.c": (images_dir() / "slow-disk.c").read_bytes(),
    }
    runtime = f"{_RUNTIME_REPOSITORY}:{variant}-{_digest(runtime_files)}"
    source_files = {"Dockerfile": f"FROM {runtime}\n{source_stage}".encode(), **_source_files()}
    if ha_from:
        source_files = _with_other_build(source_files, builds.read(ha_from))
    image = f"{LABEL}:{variant}-{_digest(source_files)}"

    if _claim(client, image):
        return image
    if not _claim(client, runtime):
        versions = {"POSTGRES": str(postgres), "PATRONI": patroni}
        arguments = {"BASE": _base_image(client, say), **versions, **_host_settings()}
        say(f"Installing PostgreSQL {postgres}, etcd and Patroni {patroni} (once, a few minutes)")
        _build(client, runtime, {**runtime_files, "downloads/ca.pem": _host_ca()}, arguments)
    say(f"Building {image}")
    _build(client, image, source_files, {})
    _prune_superseded(client, variant)
    return image


def _requirements() -> list[str]:
    return sorted(line for line in metadata.requires(_DISTRIBUTION) or [] if "extra ==" not in line)


def _source_files() -> Files:
    files = {f"opt/images/{name}": content for name, content in _read_tree(images_dir())}
    del files["opt/images/Dockerfile"], files["opt/images/slow-disk.c"]
    for package in ("ha", "lab"):
        for name, content in _read_tree(Path(str(resources.files(package)))):
            files[f"opt/lab/src/{package}/{name}"] = content
    for command in metadata.distribution(_DISTRIBUTION).entry_points.select(
        group="console_scripts"
    ):
        files[f"opt/lab/bin/{command.name}"] = _command("/opt/lab", command.module, command.attr)
    return files


def _with_other_build(files: Files, other: builds.Build) -> Files:
    return {
        **files,
        **{f"opt/other/src/{name}": content for name, content in other.files.items()},
        "opt/other/bin/ha": _command("/opt/other", other.module, other.function),
        "opt/lab/present/ha": files["opt/lab/bin/ha"],
        "opt/lab/bin/ha": files["opt/images/choose-ha"],
    }


def _command(environment: str, module: str, function: str) -> bytes:
    return (
        f"#!{environment}/bin/python\n"
        f"from {module} import {function}\n"
        f"raise SystemExit({function}())\n"
    ).encode()


def _read_tree(root: Path) -> Iterator[tuple[str, bytes]]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - {"__pycache__", "_bundled"}
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            yield path.relative_to(root).as_posix(), path.read_bytes()


def _digest(files: Files) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()[:12]


def _archive(files: Files) -> io.BytesIO:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            # Decided by content, because installers do not all keep a file's mode.
            entry.mode = 0o755 if content.startswith(b"#!") else 0o644
            archive.addfile(entry, io.BytesIO(content))
    buffer.seek(0)
    return buffer


def _host_ca() -> bytes:
    path = os.environ.get("SSL_CERT_FILE")
    try:
        return Path(path).read_bytes() + b"\n" if path else b""
    except OSError as error:
        raise LabError(f"Cannot read SSL_CERT_FILE ({path}): {error.strerror}.") from error


def _host_settings() -> dict[str, str]:
    """Docker keeps proxy arguments out of an image's history. apt reads only lower-case names."""
    settings = {
        name: os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXY_VARIABLES
    }
    settings["PIP_INDEX_URL"] = os.environ.get("PIP_INDEX_URL")
    return {name: value for name, value in settings.items() if value}


def _claim(client: DockerClient, image: str) -> bool:
    """Whether the image exists. Tagging it again records the use, so that pruning spares it."""
    repository, tag = image.split(":")
    try:
        client.api.tag(image, repository, tag)
    except NotFound:
        return False
    return True


def _build(client: DockerClient, tag: str, files: Files, arguments: dict[str, str]) -> None:
    # Without the layer cache, concurrent builds share no untagged image that one could remove.
    events = client.api.build(
        fileobj=_archive(files),
        custom_context=True,
        tag=tag,
        buildargs=arguments,
        nocache=True,
        forcerm=True,
        decode=True,
    )
    log = ""
    try:
        for event in events:
            log += event.get("stream", "")
            if "error" in event:
                # The engine's message repeats the whole failed command; the cause is in its output.
                output = re.sub(r"\x1b\[[0-9;]*m", "", log.rpartition(" ---> ")[2]).splitlines()
                cause = "\n".join([*filter(None, output[1:][-15:]), event["error"][-100:]])
                raise LabError(f"Building {tag} failed:\n{cause}")
    finally:
        _remove_leftovers(client, re.findall(r"^ ---> ([0-9a-f]{12})$", log, re.MULTILINE))


def _remove_leftovers(client: DockerClient, steps: list[str]) -> None:
    """Remove the stage that holds the host's certificates, and whatever a failed build left."""
    for image in client.api.images(filters={"dangling": True}):
        if image["Id"].removeprefix("sha256:")[:12] in steps:
            with suppress(APIError):
                client.api.remove_image(image["Id"])


def _prune_superseded(client: DockerClient, variant: str) -> None:
    oldest_kept = datetime.now(UTC) - _KEEP_UNUSED
    superseded = [
        {"reference": f"{LABEL}:{variant}-*"},
        {"reference": f"{_RUNTIME_REPOSITORY}:{variant}-*"},
        {"dangling": "true"},
    ]
    for which in superseded:
        for found in client.api.images(filters={"label": _IMAGE_LABEL, **which}):
            # The engine refuses while a container uses it, and another lab may have been faster.
            with suppress(APIError):
                image = client.images.get(found["Id"])
                times = image.attrs["Created"], image.attrs["Metadata"].get("LastTagTime")
                if max(map(datetime.fromisoformat, filter(None, times))) < oldest_kept:
                    image.remove()


def _base_image(client: DockerClient, say: Say) -> str:
    for image in (_DEBIAN, _BOOTSTRAPPED_DEBIAN):
        if client.api.images(image):
            return image
    try:
        client.images.pull(_DEBIAN)
    except APIError:
        say(f"Cannot pull {_DEBIAN}: making it from Debian's packages")
        _bootstrap_debian(client)
        return _BOOTSTRAPPED_DEBIAN
    return _DEBIAN


def _bootstrap_debian(client: DockerClient) -> None:
    if not shutil.which("mmdebstrap"):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            raise LabError(
                f"Cannot pull {_DEBIAN}: load it with `docker load`, or install mmdebstrap "
                "so that the lab can make it from Debian's packages."
            )
        install = "apt-get install --yes mmdebstrap debian-archive-keyring"
        _run("sh", "-c", f"apt-get update; {install}")
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/debian.tar"
        _run(
            "mmdebstrap",
            "--variant=minbase",
            # The same trimming as in Debian's slim image: fewer files make every commit faster.
            *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")),
            '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"',
            "trixie",
            archive,
        )
        repository, tag = _BOOTSTRAPPED_DEBIAN.split(":")
        client.api.import_image_from_file(archive, repository, tag)


def _run(*command: str) -> None:
    try:
        subprocess.run(
            command,
            env={**os.environ, **_host_settings(), "DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_BOOTSTRAP_TIMEOUT_S,
            check=True,
        )
    except subprocess.TimeoutExpired as error:
        raise LabError(f"Making the base image took over {_BOOTSTRAP_TIMEOUT_S} s.") from error
    except subprocess.CalledProcessError as error:
        raise LabError(f"Making the base image failed:\n{error.stderr[-1000:]}") from error
