"""The PATRONI_* variables, laid over the files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ha.config import files, network, postgres
from ha.config.errors import ConfigError
from ha.config.reader import Field, Report, closest
from ha.config.sections import LOG, OTHER_SYSTEMS
from ha.config.tree import Node, nested, tree_of

WHOLE = "PATRONI_CONFIGURATION"

_SECTIONS = {
    "etcd3": network.ETCD,
    "restapi": network.REST.keys() - {"authentication", "auth"},
    "ctl": network.CTL.keys() - {"authentication", "auth"},
    "log": LOG,
    "postgresql": (
        *("listen", "connect_address", "proxy_address", "database"),
        *("data_dir", "config_dir", "bin_dir", "pgpass"),
    ),
}
_KEYS = {
    **{key: key for key in ("name", "scope", "namespace", "thread_pool_size", "thread_stack_size")},
    **{f"{name}_{key}": f"{name}.{key}" for name, keys in _SECTIONS.items() for key in keys},
    **{f"postgresql_bin_{name}": f"postgresql.bin_name.{name}" for name in postgres.PROGRAMS},
    **{
        f"{name}_{key}": f"{name}.authentication.{key}"
        for name in ("restapi", "ctl")
        for key in network.CREDENTIALS
    },
    **{
        f"{user}_{key}": f"postgresql.authentication.{user}.{key}"
        for user in postgres.USERS
        for key in (*network.CREDENTIALS, *postgres.LIBPQ)
    },
}
_LISTS = ("etcd3.hosts", "restapi.allowlist")
_MAPPINGS = ("log.loggers", "restapi.http_extra_headers", "restapi.https_extra_headers")


def _value(variable: str, key: str, typed: str) -> Node:
    """Text, except that lists and mappings are YAML whose outer brackets may be left out."""
    bare = typed.strip()
    if key in _MAPPINGS:
        source = bare if bare.startswith("{") else f"{{{bare}}}"
    elif key in _LISTS and re.fullmatch(r"(?s)-.*|\[.*\]", bare):
        source = bare
    elif key in _LISTS and bare.startswith(("'", '"')):
        source = f"[{bare}]"
    else:
        return tree_of(typed, variable)
    return tree_of(files.parse(os.fsencode(source), variable).plain(), variable)


def _overlay(tree: Node, variables: Mapping[str, str], report: Report) -> Node:
    for variable, typed in variables.items():
        name = variable.removeprefix("PATRONI_").lower()
        here = Field(Node(None, variable), report)
        if name in _KEYS:
            try:
                tree = tree.overlaid(nested(_KEYS[name], _value(variable, _KEYS[name], typed)))
            except ConfigError:
                here.reject("is not valid YAML; quote values with symbols")
        elif (system := name.partition("_")[0]) in OTHER_SYSTEMS:
            here.reject(OTHER_SYSTEMS[system])
        elif variable == WHOLE:
            here.say("ignored: a file was given")
        else:
            meant = closest(name, _KEYS)
            hint = f"; did you mean PATRONI_{meant.upper()}?" if meant else ""
            here.say(f"unknown variable, ignored{hint}")
    return tree


def gather(path: Path | None, environ: Mapping[str, str], report: Report) -> Node:
    """Everything that configures this node, as one tree."""
    variables = {k: v for k, v in sorted(environ.items()) if k.startswith("PATRONI_") and v}
    if path is not None:
        return _overlay(files.read_path(path), variables, report)
    if not variables:
        raise ConfigError([f"no configuration: name a file or a directory, or set {WHOLE}"])
    if WHOLE not in variables:
        return _overlay(Node({}, "environment"), variables, report)
    for variable in variables:
        if variable != WHOLE:
            Field(Node(None, variable), report).say(f"ignored: {WHOLE} is the whole configuration")
    return files.parse_mapping(os.fsencode(variables[WHOLE]), WHOLE)
