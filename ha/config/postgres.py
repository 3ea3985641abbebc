"""The `postgresql` section, which both the local files and `/config` have."""

import getpass
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ha.config import methods, parameters, values
from ha.config.model import Address, Login, Method, PostgresConfig
from ha.config.network import CREDENTIALS, credentials
from ha.config.reader import Field, Invalid, Reader, Table, ignored, pick, refused, section

PROGRAMS = (
    "pg_ctl",
    "initdb",
    "pg_controldata",
    "pg_basebackup",
    "postgres",
    "pg_isready",
    "pg_rewind",
)
LIBPQ: Table = {
    "sslmode": values.choice("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "sslpassword": values.identifier,
    "sslnegotiation": values.choice("postgres", "direct"),
    "gssencmode": values.choice("disable", "prefer", "require"),
    "channel_binding": values.choice("disable", "prefer", "require"),
    **dict.fromkeys(("sslcert", "sslkey", "sslrootcert", "sslcrl", "sslcrldir"), values.line),
}
USERS = ("superuser", "replication", "rewind")
_CALLBACKS = ("on_start", "on_stop", "on_restart", "on_reload", "on_role_change")
_CLONE_LISTS = ("create_replica_methods", "create_replica_method")


def _listen(field: Field) -> tuple[Address, ...]:
    """`host,host:port`: one port, after the last host."""
    *others, last = values.line(field).split(",")
    final = values.parse_address(last, 5432)
    addresses = (*(values.parse_address(host, final.port) for host in others), final)
    if any(address.port != final.port for address in addresses):
        raise Invalid("PostgreSQL has one port; write it after the last host")
    return addresses


def _database(field: Field) -> str:
    name = values.identifier(field)
    if not name.isprintable():  # it becomes part of the URL that this member publishes
        raise Invalid("must not have control or invisible characters")
    return name


def _user(*required: str) -> Reader:
    return lambda field: credentials(field, {**CREDENTIALS, **LIBPQ}, required)


_ANYWHERE: Table = {
    "bin_dir": values.path,
    "bin_name": section(dict.fromkeys(PROGRAMS, values.line)),
    "database": _database,
    "custom_conf": values.path,
    "recovery_conf": parameters.standby_recovery,
    "pg_hba": values.lines,
    "pg_ident": values.lines,
    "use_unix_socket": values.truthy,
    "use_unix_socket_repl": values.truthy,
    "use_pg_rewind": values.truthy,
    "remove_data_directory_on_rewind_failure": values.truthy,
    "remove_data_directory_on_diverged_timelines": values.truthy,
    **dict.fromkeys(_CLONE_LISTS, values.words),
    "basebackup": methods.basebackup,
    "callbacks": section(dict.fromkeys(_CALLBACKS, values.command)),
    "pre_promote": values.command,
    "before_stop": values.command,
    "pg_ctl_timeout": values.integer(1, counts=values.SECONDS),
    "rewind": refused("options for pg_rewind are not supported"),
}
_NODE_ONLY: Table = {
    "listen": _listen,
    "connect_address": values.reachable_address(5432),
    "proxy_address": values.reachable_address(5432),
    "data_dir": values.path,
    "config_dir": values.path,
    "pgpass": values.path,
    "authentication": section(
        {"superuser": _user(), "replication": _user("username"), "rewind": _user("username")},
        required=["replication"],
    ),
}
LOCAL: Table = {
    **_NODE_ONLY,
    **_ANYWHERE,
    "parameters": parameters.local_parameters,
    "use_slots": ignored("only /config (or bootstrap.dcs) sets it"),
    "cluster_name": ignored("it comes from scope"),
    **dict.fromkeys(("superuser", "replication"), refused("move it under authentication")),
}
_SHARED: Table = {
    **dict.fromkeys(_NODE_ONLY, ignored("only a node's own file sets it")),
    **_ANYWHERE,
    "parameters": parameters.shared_parameters,
    "use_slots": values.boolean,
}


def _with_methods(field: Field, table: Table) -> Table:
    lists = [field[key].value for key in _CLONE_LISTS if isinstance(field[key].value, list)]
    chosen = {node.text for nodes in lists for node in nodes}
    blocks = methods.blocks_in(field, table, chosen)
    return {**table, **{name: methods.clone_method(name) for name in blocks}}


def local_section(field: Field) -> dict[str, Any]:
    found = field.section(_with_methods(field, LOCAL), ("listen", "data_dir", "authentication"))
    if "listen" in found:
        found.setdefault("connect_address", values.advertised(field, found["listen"][0]))
    return found


def shared_section(field: Field) -> dict[str, Any]:
    return field.section(_with_methods(field, _SHARED))


def _login(user: Mapping[str, str]) -> Login:
    # initdb names the superuser after the account that runs it.
    name = user.get("username") or getpass.getuser()
    return Login(name, user.get("password"), pick(user, *LIBPQ))


def _clone_methods(found: Mapping[str, Any], notes: list[str]) -> tuple[Method, ...]:
    chosen = []
    for name in found.get(_CLONE_LISTS[0]) or found.get(_CLONE_LISTS[1]) or ["basebackup"]:
        if isinstance(found.get(name), Method):
            chosen.append(found[name])
        elif name == "basebackup":
            chosen.append(Method(name))
        else:
            notes.append(f"postgresql.{name}: this clone method has no block; its name is run")
            chosen.append(Method(name, command=(name,)))
    return tuple(chosen)


def join(
    local: Mapping[str, Any], shared: Mapping[str, Any], scope: str, synchronous: bool
) -> tuple[PostgresConfig, list[str]]:
    """A local key replaces the shared one whole; only `parameters` merge name by name."""
    found, notes = {**shared, **local}, list[str]()
    hosts, port = tuple(address.host for address in local["listen"]), local["listen"][0].port
    settings = {
        **parameters.DEFAULTS,
        **shared.get("parameters", {}),
        **local.get("parameters", {}),
        "listen_addresses": ",".join(hosts),
        "port": str(port),
        "cluster_name": scope,
    }
    if synchronous and settings.pop("synchronous_standby_names", None):
        key = "postgresql.parameters.synchronous_standby_names"
        notes.append(f"{key}: ignored: the agent sets it while synchronous_mode is on")
    users = {"rewind": local["authentication"].get("superuser", {}), **local["authentication"]}
    # A method's block may have any name, that of one of the model's fields included.
    same_name = [f.name for f in fields(PostgresConfig) if f.name in {**LOCAL, **_SHARED}]
    arguments = {
        "config_dir": local["data_dir"],
        **pick(found, *same_name),
        **{user: _login(users.get(user, {})) for user in USERS},
        "listen_hosts": hosts,
        "port": port,
        "bin_names": found.get("bin_name", {}),
        "parameters": {name: value for name, value in settings.items() if value is not None},
        "clone_methods": _clone_methods(found, notes),
    }
    return PostgresConfig(**arguments), notes
