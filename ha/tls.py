"""TLS contexts for etcd and the REST port."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from ha.config.model import RestConfig, Tls
from ha.errors import HaError

_VERIFY_CLIENT = {
    "none": ssl.CERT_NONE,
    "optional": ssl.CERT_OPTIONAL,
    "required": ssl.CERT_REQUIRED,
}


class TlsError(HaError):
    """A certificate, key or cipher list cannot be used."""


def client_context(tls: Tls, insecure: bool = False) -> ssl.SSLContext:
    """Trusts `tls.ca`, or the system's authorities when there is none."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif tls.ca is None:
        context.load_default_certs()
    _load_files(context, tls)
    return context


def server_context(rest: RestConfig) -> ssl.SSLContext | None:
    """None when there is no certificate, which means plain HTTP."""
    if rest.tls.cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = _VERIFY_CLIENT[rest.verify_client]
    _load_files(context, rest.tls)
    if rest.ciphers:
        with _using(f"the ciphers {rest.ciphers!r}"):
            context.set_ciphers(rest.ciphers)
    return context


def _load_files(context: ssl.SSLContext, tls: Tls) -> None:
    if tls.ca:
        with _using(f"the CA file {tls.ca}"):
            context.load_verify_locations(tls.ca)
    if tls.cert:
        with _using(f"the certificate {tls.cert} with the key in {tls.key or tls.cert}"):
            # Given no password at all, OpenSSL would wait for one on the terminal.
            context.load_cert_chain(tls.cert, tls.key, tls.key_password or "")


@contextmanager
def _using(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TlsError(f"cannot use {what}: {error}") from error
