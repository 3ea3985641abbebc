"""Creates and removes a lab's network, volumes and containers. All carry the lab's label."""

import json
import random
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from docker import DockerClient
from docker.errors import APIError, NotFound
from docker.models.networks import Network
from docker.types import IPAMConfig, IPAMPool, LogConfig

from lab import disks
from lab.engine import LABEL
from lab.errors import LabError
from lab.files import files_for
from lab.host import Host
from lab.stand import Stand

T = TypeVar("T")
R = TypeVar("R")

_SUBNET_TRIES = 20
_SMALL_DISK_MB = 768


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Waits for all of them even on Ctrl-C, so that none creates something after the clean-up."""
    with ThreadPoolExecutor(max_workers=16) as pool:
        return list(pool.map(work, items))


def addresses(stand: Stand, subnet: str) -> dict[str, str]:
    base = subnet.rpartition(".")[0]
    numbers = {name: 21 + index for index, name in enumerate(stand.etcd_names)}
    numbers |= {name: 11 + index for index, name in enumerate(stand.node_names)}
    return {name: f"{base}.{n}" for name, n in (numbers | {"client": 2, "proxy": 3}).items()}


def create(docker: DockerClient, lab: str, stand: Stand, image: str, port: int | None) -> None:
    """Creates everything and starts nothing. The network's labels describe the lab."""
    password = secrets.token_hex(12)
    network, subnet = _create_network(docker, lab, stand)
    hosts = addresses(stand, subnet)
    certificates = _certificates(docker, lab, image, hosts) if stand.tls else []
    _create_volumes(docker, lab, stand, image)

    def create_one(name: str) -> None:
        options = _options(name, lab, stand)
        if name == "proxy":  # an internal network cannot publish a port
            ports = {f"{5432 + n}/tcp": ("127.0.0.1", port + n if port else None) for n in (0, 1)}
            options |= {"network": f"{lab}-outside", "ports": ports}
            docker.networks.create(f"{lab}-outside", labels={LABEL: lab})
        else:
            endpoint = docker.api.create_endpoint_config(ipv4_address=hosts[name])
            options |= {"network": lab, "networking_config": {lab: endpoint}}
        container = docker.containers.create(
            image,
            name=f"{lab}-{name}",
            hostname=name,
            labels={LABEL: lab},
            init=True,
            extra_hosts=hosts,
            dns=["127.0.0.1"],  # no name look-up leaves the lab
            log_config=LogConfig(type="json-file", config={"max-size": "200m"}),
            **options,
        )
        if name == "proxy":
            network.connect(container, ipv4_address=hosts[name])
        Host(name, hosts[name], container).put(files_for(name, stand, password, certificates))

    in_parallel(create_one, [name for name in hosts if name != "proxy" or port is not None])


def _create_volumes(docker: DockerClient, lab: str, stand: Stand, image: str) -> None:
    if stand.production:
        docker.volumes.create(f"{lab}-archive", labels={LABEL: lab})
    if stand.power_cuts:
        disks.create(docker, lab, image, stand.node_names)
        return
    # A production node has more WAL, and room for a directory that was moved aside.
    size = _SMALL_DISK_MB * (2 if stand.production else 1)
    small = {"type": "tmpfs", "device": "tmpfs", "o": f"size={size}m,uid=999,gid=999"}
    for node in stand.node_names:
        options = small if stand.small_disk else {}
        docker.volumes.create(f"{lab}-{node}", driver_opts=options, labels={LABEL: lab})


def _options(name: str, lab: str, stand: Stand) -> dict[str, Any]:
    if name == "proxy":
        return {"command": ["haproxy", "-db", "-f", "/etc/lab/haproxy.cfg"], "user": "haproxy"}
    archive = [f"{lab}-archive:/archive"] if stand.production else []
    if name == "client":
        # It reads a dead node's WAL, and keeps a volume in memory alive while its node is down.
        # A second mount would also keep a file system alive through a real power cut.
        nodes = [] if stand.power_cuts else stand.node_names
        volumes = [*(f"{lab}-{node}:/nodes/{node}:ro" for node in nodes), *archive]
        return {"command": ["python", "-m", "lab.inside.observer"], "volumes": volumes}
    options: dict[str, Any] = {"command": ["/opt/images/node"], "cap_add": ["NET_ADMIN"]}
    if name in stand.etcd_names:
        options |= {"mem_limit": "1g", "volumes": ["/var/lib/etcd"]}
    if name in stand.node_names:
        volumes = [*options.get("volumes", []), f"{lab}-{name}:/var/lib/postgresql", *archive]
        # A volume in memory counts against the container that writes to it.
        memory = "1g" if not stand.small_disk else "3g" if stand.production else "2g"
        options |= {"mem_limit": memory, "shm_size": "256m", "volumes": volumes}
    return options


def _create_network(docker: DockerClient, lab: str, stand: Stand) -> tuple[Network, str]:
    labels = {LABEL: lab, f"{LABEL}.stand": json.dumps(asdict(stand))}
    for third in random.SystemRandom().sample(range(256), _SUBNET_TRIES):
        subnet = f"10.213.{third}.0/24"
        ipam = IPAMConfig(pool_configs=[IPAMPool(subnet=subnet)])
        try:
            return docker.networks.create(lab, internal=True, ipam=ipam, labels=labels), subnet
        except APIError as error:
            if "overlap" not in str(error.explanation):
                raise
    raise LabError("Docker has no free subnet in 10.213.0.0/16 for the lab's network.")


def _certificates(docker: DockerClient, lab: str, image: str, hosts: dict[str, str]) -> list[str]:
    names = [f"DNS:{name},IP:{address}" for name, address in hosts.items()]
    command = ["/opt/images/make-certificates", ",".join([*names, "DNS:localhost,IP:127.0.0.1"])]
    output = docker.containers.run(
        image, command, remove=True, network_mode="none", labels={LABEL: lab}
    )
    return output.decode().split("===\n")


def remove(docker: DockerClient, lab: str) -> bool:
    """Removes what carries this lab's label and nothing else. False if there was nothing."""
    ours: dict[str, Any] = {"label": f"{LABEL}={lab}"}

    def remove_container(container: dict[str, Any]) -> None:
        with suppress(NotFound):
            docker.api.remove_container(container["Id"], v=True, force=True)

    containers = docker.api.containers(all=True, filters=ours)
    in_parallel(remove_container, containers)
    disks.remove(docker, lab)
    others: list[Any] = [*docker.networks.list(filters=ours), *docker.volumes.list(filters=ours)]
    in_parallel(lambda thing: thing.remove(), others)
    return bool(containers or others)
