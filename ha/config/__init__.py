"""Reads Patroni's configuration: the local YAML and the `/config` key."""
