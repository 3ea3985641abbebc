"""The configuration files of a cluster's containers. Both agents get the same ones."""

import json
from collections.abc import Mapping
from string import Template
from typing import Any

import yaml

from lab import production
from lab.bundled import images_dir
from lab.stand import PROFILES, Stand

SCOPE = "demo"
PREFIX = f"/service/{SCOPE}/"
DATA_DIR = "/var/lib/postgresql/data"
_CA, _CERT, _KEY = (f"/etc/lab/tls/{name}" for name in ("ca.crt", "node.crt", "node.key"))
_POSTGRES_KEY = "/etc/lab/tls/postgres.key"  # PostgreSQL wants one that only it can read
_ETCD_QUOTA_BYTES = 24 << 20


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = overlay(merged[key], value) if both else value
    return merged


def files_for(name: str, stand: Stand, password: str, certificates: list[str]) -> dict[str, str]:
    """By path under /etc/lab."""
    shared = {
        "nodes": stand.node_names,
        "etcd": stand.etcd_names,
        "prefix": PREFIX,
        "password": password,
        "tls": stand.tls,
        "production": stand.production,
        "delayed": stand.delayed_node,
    }
    files = {"lab.json": json.dumps(shared), "pgpass": f"*:*:*:*:{password}\n"}
    if certificates:
        ca, certificate, key = certificates
        files |= {"tls/ca.crt": ca, "tls/node.crt": certificate, "tls/node.key": key}
        files["tls/postgres.key"] = key
    if name in stand.etcd_names:
        files["etcd.yml"] = yaml.safe_dump(_etcd(name, stand))
    if name in stand.node_names:
        files["node.yml"] = yaml.safe_dump(_node(name, stand, password), sort_keys=False)
        files["agent"] = stand.agent_of(name)
        files |= {"clock": "+0\n"} if stand.fake_clock else {}
        files |= {"production": ""} if stand.production else {}
    if name == "proxy":
        check = "check port 8008" + (f" check-ssl ca-file {_CA}" if stand.tls else "")
        servers = "\n".join(f"    server {node} {node}:5432 {check}" for node in stand.node_names)
        template = Template((images_dir() / "haproxy.cfg").read_text())
        files["haproxy.cfg"] = template.substitute(servers=servers)
    return files


def _etcd(name: str, stand: Stand) -> dict[str, Any]:
    scheme = "https" if stand.tls else "http"
    config: dict[str, Any] = {
        "name": name,
        "data-dir": "/var/lib/etcd/data",
        "listen-peer-urls": "http://0.0.0.0:2380",
        "listen-client-urls": f"{scheme}://0.0.0.0:2379",
        "initial-advertise-peer-urls": f"http://{name}:2380",
        "advertise-client-urls": f"{scheme}://{name}:2379",
        "initial-cluster": ",".join(f"{peer}=http://{peer}:2380" for peer in stand.etcd_names),
        "enable-grpc-gateway": True,  # on by default with flags, but not with a file
        "quota-backend-bytes": _ETCD_QUOTA_BYTES,
        "snapshot-count": 1000,  # until a snapshot, what filled the quota stays in memory
        "auto-compaction-mode": "periodic",
        "auto-compaction-retention": "10m",
        "log-level": "warn",
    }
    if stand.tls:
        config["client-transport-security"] = {
            "cert-file": _CERT,
            "key-file": _KEY,
            "trusted-ca-file": _CA,
            "client-cert-auth": True,
        }
    return config


def _node(name: str, stand: Stand, password: str) -> dict[str, Any]:
    dcs = {"postgresql": {"use_pg_rewind": True}, **PROFILES[stand.profile]}
    if stand.agent == "mixed":  # either agent may create the cluster
        dcs = {"synchronous_mode": "quorum", "failsafe_mode": True, "peer_lease": 0, **dcs}
    kind = "hostssl" if stand.tls else "host"
    users = {"superuser": "postgres", "replication": "repl", "rewind": "rewind"}
    parameters = {"unix_socket_directories": "/run/postgresql", "log_checkpoints": "off"}
    if stand.small_disk and not stand.production:
        parameters |= {"max_wal_size": "64MB", "min_wal_size": "32MB"}
    config: dict[str, Any] = {
        "scope": SCOPE,
        "name": name,
        "etcd3": {"hosts": ",".join(f"{host}:2379" for host in stand.etcd_names)},
        "restapi": {"listen": "0.0.0.0:8008", "connect_address": f"{name}:8008"},
        "bootstrap": {
            "dcs": overlay(dcs, stand.dcs),
            "initdb": [{"encoding": "UTF8"}, "data-checksums"],
            "pg_hba": [
                f"{kind} replication repl samenet scram-sha-256",
                f"{kind} all all samenet scram-sha-256",
            ],
        },
        "postgresql": {
            "listen": "0.0.0.0:5432",
            "connect_address": f"{name}:5432",
            "data_dir": DATA_DIR,
            "bin_dir": "/opt/postgresql/bin",
            "basebackup": {"checkpoint": "fast"},
            "authentication": {
                role: {"username": user, "password": password} for role, user in users.items()
            },
            "parameters": parameters,
        },
    }
    if stand.tags and name == stand.ordinary_nodes[-1]:
        config["tags"] = dict(stand.tags)
    config = overlay(config, stand.local)
    if stand.production:
        config = overlay(config, production.node_settings(config, name == stand.delayed_node))
    return overlay(config, _secured(password)) if stand.tls else config


def _secured(password: str) -> dict[str, Any]:
    verified = {"sslmode": "verify-ca", "sslrootcert": _CA}
    return {
        "etcd3": {
            "protocol": "https",
            "cacert": _CA,
            "cert": _CERT,
            "key": _KEY,
            "username": "root",
            "password": password,
        },
        "restapi": {
            "certfile": _CERT,
            "keyfile": _KEY,
            "cafile": _CA,
            "verify_client": "optional",
            "authentication": {"username": "lab", "password": password},
        },
        "ctl": {"cacert": _CA, "certfile": _CERT, "keyfile": _KEY},
        "postgresql": {
            "authentication": {"replication": dict(verified), "rewind": dict(verified)},
            "parameters": {"ssl": "on", "ssl_cert_file": _CERT, "ssl_key_file": _POSTGRES_KEY},
        },
    }
