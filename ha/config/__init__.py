"""Reads Patroni's configuration: the local YAML and the `/config` key."""

from ha.config.dynamic import corrections_in, problems_in, settings_from
from ha.config.errors import ConfigError
from ha.config.loader import LocalConfig, bootstrap_document, load, load_client
from ha.config.model import ClientConfig, Config
from ha.config.parameters import COMMAND_LINE_PARAMETERS
from ha.config.tags import tags_from
from ha.config.tree import merge_patch

__all__ = [
    "COMMAND_LINE_PARAMETERS",
    "ClientConfig",
    "Config",
    "ConfigError",
    "LocalConfig",
    "bootstrap_document",
    "corrections_in",
    "load",
    "load_client",
    "merge_patch",
    "problems_in",
    "settings_from",
    "tags_from",
]
