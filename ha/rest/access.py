"""Who may send a request that changes anything."""

import hmac
from base64 import b64encode
from collections.abc import Iterator
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Literal
from urllib.parse import urlsplit

from ha.config.model import Login, RestConfig
from ha.core.state import State
from ha.rest.names import Names

LOOPBACK = ("127.0.0.0/8", "::1")

Network = IPv4Network | IPv6Network


def basic_auth(login: Login) -> str:
    return "Basic " + b64encode(f"{login.username}:{login.password or ''}".encode()).decode()


def is_authenticated(rest: RestConfig, header: str) -> bool:
    if rest.login is None:
        return True
    return hmac.compare_digest(header.encode(errors="replace"), basic_auth(rest.login).encode())


def level(rest: RestConfig) -> Literal["open", "members", "protected"]:
    if _has_credentials(rest):
        return "protected"
    if not rest.allowlist:
        return "members"
    networks, _ = _split(rest.allowlist)
    return "open" if any(network.prefixlen == 0 for network in networks) else "protected"


class Addresses:
    """Checks a caller's address, and never waits for DNS."""

    def __init__(self) -> None:
        self._names = Names()

    def allow(self, address: str, rest: RestConfig, state: State, member_call: bool) -> bool:
        """Members' own calls pass any allowlist: otherwise it would switch failover off."""
        if not _checks_addresses(rest):
            return True
        listed = rest.allowlist or LOOPBACK
        if _within(address, listed):
            return True
        hosts = list(_split(listed)[1])
        if member_call or rest.allowlist_include_members or not rest.allowlist:
            hosts += _member_hosts(state)
        return any(address in self._names.known(host) for host in hosts)

    def refresh(self, rest: RestConfig, state: State) -> None:
        """Has the names looked up before a request needs them."""
        if _checks_addresses(rest):
            for host in (*_split(rest.allowlist)[1], *_member_hosts(state)):
                self._names.known(host)


def _has_credentials(rest: RestConfig) -> bool:
    return rest.login is not None or rest.verify_client != "none"


def _checks_addresses(rest: RestConfig) -> bool:
    return bool(rest.allowlist) or rest.allowlist_include_members or not _has_credentials(rest)


def _member_hosts(state: State) -> Iterator[str]:
    urls = {*(state.view.failsafe or {}).values(), *state.local.memory.members.values()}
    for member in state.known.values():
        urls.update((member.api_url, member.conn_url))
    return filter(None, (urlsplit(url).hostname for url in urls))


@lru_cache(maxsize=8)
def _split(entries: tuple[str, ...]) -> tuple[tuple[Network, ...], tuple[str, ...]]:
    networks, hosts = [], []
    for entry in entries:
        try:
            networks.append(ip_network(entry, strict=False))
        except ValueError:
            hosts.append(entry)
    return tuple(networks), tuple(hosts)


@lru_cache(maxsize=256)
def _within(address: str, entries: tuple[str, ...]) -> bool:
    return any(ip_address(address) in network for network in _split(entries)[0])
