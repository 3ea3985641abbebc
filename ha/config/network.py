"""The sections that say how to connect and be connected to: `etcd3`, `restapi` and `ctl`."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ha.config import values
from ha.config.model import Address, CtlConfig, EtcdConfig, Login, RestConfig, Tls
from ha.config.reader import Field, Invalid, Table, ignored, pick, refused

CREDENTIALS: Table = {"username": values.identifier, "password": values.identifier}
_KEY_PAIR: Table = {
    "certfile": values.path,
    "keyfile": values.path,
    "keyfile_password": values.identifier,
}


def credentials(field: Field, table: Table, required: Iterable[str]) -> dict[str, Any]:
    found = field.section(table, required)
    if "password" in field.value and field["password"].value is None:
        field["password"].say("is empty; quote a password that starts with # or &, or is null")
    return found


def _basic_auth(field: Field) -> Login | None:
    found = credentials(field, CREDENTIALS, CREDENTIALS if field.value else ())
    if ":" in found.get("username", ""):
        field["username"].reject("Basic authentication allows no colon in a name")
    return Login(**found) if len(found) == len(CREDENTIALS) else None


def _needs(field: Field, key: str, other: str) -> None:
    if not field[key].is_empty and field[other].is_empty:
        field[other].reject(f"is required with {key}")


def _endpoints(field: Field) -> tuple[str, ...]:
    endpoints = values.words(field)
    if not endpoints:
        raise Invalid("expected at least one host")
    if any("@" in endpoint for endpoint in endpoints):
        raise Invalid("put credentials in etcd3.username and etcd3.password")
    for endpoint in endpoints:
        _url(endpoint, "http", 2379)
    return endpoints


def _url(endpoint: str, protocol: str, port: int) -> str:
    scheme, _, rest = endpoint.rpartition("://")
    address = values.parse_address(rest.rstrip("/"), port)
    if scheme.lower() not in ("", "http", "https") or address.host == "*":
        raise Invalid("expected host:port, or a URL with http or https")
    return f"{scheme.lower() or protocol}://{address}"


_ENDPOINT_KEYS = ("url", "hosts", "host")  # the first one present applies
ETCD: Table = {
    **dict.fromkeys(_ENDPOINT_KEYS, _endpoints),
    "port": values.integer(1, 65535),
    "protocol": values.choice("http", "https"),
    **dict.fromkeys(("cacert", "cert", "key"), values.path),
    **CREDENTIALS,
    "use_proxies": ignored("the endpoints are used as listed"),
    **dict.fromkeys(
        ("srv", "srv_suffix", "proxy"), refused("is not supported; list endpoints in etcd3.hosts")
    ),
}


def etcd(field: Field) -> EtcdConfig | None:
    found = field.section(ETCD)
    for key, other in (("username", "password"), ("password", "username"), ("key", "cert")):
        _needs(field, key, other)
    if all(field[key].is_empty for key in (*_ENDPOINT_KEYS, "srv", "proxy")):
        field["hosts"].reject("is required")
    given = [key for key in _ENDPOINT_KEYS if key in found]
    if not given:
        return None
    for key in given[1:]:
        field[key].say(f"ignored: etcd3.{given[0]} is set")
    protocol, port = found.get("protocol", "http"), found.get("port", 2379)
    urls = tuple(dict.fromkeys(_url(endpoint, protocol, port) for endpoint in found[given[0]]))
    tls = Tls(found.get("cacert"), found.get("cert"), found.get("key"))
    if tls != Tls() and not any(url.startswith("https") for url in urls):
        field.say("the certificates are unused without `protocol: https`")
    login = Login(found["username"], found.get("password")) if "username" in found else None
    return EtcdConfig(urls, tls, login)


def _allowlist(field: Field) -> tuple[str, ...]:
    entries = values.words(field)
    for position, entry in enumerate(entries, 1):
        try:
            ipaddress.ip_network(entry, strict=False)
        except ValueError:
            if not values.is_host(entry):
                raise Invalid(f"entry {position} is no address, network or host name") from None
    return entries


def _headers(field: Field) -> dict[str, str]:
    if not all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) for name in field.entries()):
        raise Invalid("has a key that cannot be a header's name")
    return values.mapping_of(values.line)(field)


def _rest_listen(field: Field) -> Address:
    address = values.parse_address(values.line(field), 8008)
    return Address("0.0.0.0", address.port) if address.host == "*" else address


_OLD_AUTH = refused("write it as authentication.username and authentication.password")
REST: Table = {
    "listen": _rest_listen,
    "connect_address": values.reachable_address(None),
    "authentication": _basic_auth,
    "auth": _OLD_AUTH,
    **_KEY_PAIR,
    "cafile": values.path,
    "verify_client": values.choice("none", "optional", "required"),
    "ciphers": values.line,
    "allowlist": _allowlist,
    "allowlist_include_members": values.boolean,
    "http_extra_headers": _headers,
    "https_extra_headers": _headers,
    **dict.fromkeys(
        ("request_queue_size", "thread_pool_size", "server_tokens"),
        ignored("it tunes Patroni's own web server"),
    ),
}
CTL: Table = {
    "insecure": values.boolean,
    "cacert": values.path,
    **_KEY_PAIR,
    "authentication": _basic_auth,
    "auth": _OLD_AUTH,
}


def rest_section(field: Field) -> dict[str, Any]:
    """The section as a server needs it."""
    found = field.section(REST, required=["listen"])
    _needs(field, "keyfile", "certfile")
    if found.get("verify_client", "none") != "none":
        _needs(field, "verify_client", "certfile")
        _needs(field, "verify_client", "cafile")
    if "listen" in found:
        found.setdefault("connect_address", values.advertised(field, found["listen"]))
    return found


def client_rest_section(field: Field) -> dict[str, Any]:
    """A client's file may have the section only for its credentials."""
    return field.section(REST) if field["listen"].is_empty else rest_section(field)


def ctl_section(field: Field) -> dict[str, Any]:
    _needs(field, "keyfile", "certfile")
    return field.section(CTL)


def _tls(ca: Any, found: Mapping[str, Any]) -> Tls:
    return Tls(ca, found.get("certfile"), found.get("keyfile"), found.get("keyfile_password"))


def rest_config(found: Mapping[str, Any]) -> RestConfig:
    secure = found.get("https_extra_headers", {}) if "certfile" in found else {}
    return RestConfig(
        found["listen"],
        found["connect_address"],
        found.get("authentication"),
        _tls(found.get("cafile"), found),
        extra_headers=found.get("http_extra_headers", {}) | secure,
        **pick(found, "verify_client", "ciphers", "allowlist", "allowlist_include_members"),
    )


def ctl_config(ctl: Mapping[str, Any], rest: Mapping[str, Any]) -> CtlConfig:
    # The server's certificate stands in only where peers ask for one.
    borrow = "certfile" not in ctl and rest.get("verify_client", "none") != "none"
    return CtlConfig(
        _tls(ctl.get("cacert", rest.get("cafile")), rest if borrow else ctl),
        ctl.get("insecure", False),
        ctl.get("authentication", rest.get("authentication")),
    )
