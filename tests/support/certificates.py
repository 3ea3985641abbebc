"""A throwaway certificate authority with one server and one client certificate."""

from dataclasses import dataclass

import trustme

from ha.config.model import Tls


@dataclass(frozen=True)
class Certificates:
    server: Tls  # valid for 127.0.0.1 and localhost
    client: Tls


def make_certificates(directory):
    """Neither certificate has a common name, which etcd's gateway refuses when auth is on."""
    directory.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")

    def issue(name, *identities):
        tls = Tls(directory / "ca.pem", directory / f"{name}.pem", directory / f"{name}.key")
        issued = authority.issue_cert(*identities)
        issued.cert_chain_pems[0].write_to_path(tls.cert)
        issued.private_key_pem.write_to_path(tls.key)
        tls.key.chmod(0o600)
        return tls

    return Certificates(issue("server", "127.0.0.1", "localhost"), issue("client", "ha.invalid"))
