"""Finds out whether strangers can use etcd."""

import asyncio
import ipaddress
from base64 import b64encode
from collections.abc import Collection

from ha.config.model import EtcdConfig, Tls
from ha.etcd.errors import EtcdError
from ha.etcd.gateway import Gateway, Member


async def open_endpoints(config: EtcdConfig, prefix: str, timeout: float) -> tuple[str, ...]:
    """Those that answer a read under `prefix` from a client with no certificate or password."""
    request = {"key": b64encode(prefix.encode()).decode(), "serializable": True}

    async def answers(gateway: Gateway, member: Member) -> bool:
        try:
            async with asyncio.timeout(timeout):
                await gateway.call(member, "kv/range", request)
        except (EtcdError, TimeoutError):
            return False
        return True

    gateway = Gateway(EtcdConfig(config.urls, Tls(config.tls.ca)))
    try:
        found = await asyncio.gather(*(answers(gateway, member) for member in gateway.members))
    finally:
        await gateway.close()
    return tuple(url for url, is_open in zip(config.urls, found, strict=True) if is_open)


def on_loopback(host: str, addresses: Collection[str]) -> bool:
    """`addresses` are those that the host's name resolves to, if any."""
    return all(map(_is_loopback, addresses or [host]))


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
