"""One cluster's keys in etcd, as the core's values."""

import asyncio
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from ha.clock import now
from ha.config import ConfigError, problems_in
from ha.core.actions import Leased
from ha.core.cluster import CONFIG, Cluster
from ha.errors import HaError
from ha.etcd.client import Delete, EtcdClient, Put
from ha.etcd.keys import decode, encode


class ConfigMissing(HaError):
    """There is no `/config` to change."""


class ConfigConflict(HaError):
    """Somebody else changed `/config` first."""


class Store:
    """Keys are relative to the prefix. Calls raise `EtcdError` after `timeout` seconds."""

    def __init__(self, client: EtcdClient, prefix: str) -> None:
        self.client = client
        self.prefix = prefix

    async def read(self, timeout: float) -> Cluster:
        return decode(await self.client.read(self.prefix, timeout), self.prefix)

    async def write(
        self, expect: Mapping[str, int], changes: Mapping[str, object], timeout: float
    ) -> Cluster:
        """Returns the cluster right after the transaction, applied or not. None deletes a key."""
        result = await self.client.transact(
            {self.prefix + key: revision for key, revision in expect.items()},
            [self._operation(key, value) for key, value in changes.items()],
            self.prefix,
            timeout,
        )
        return decode(result.listing, self.prefix)

    async def edit_config(
        self, change: Callable[[dict[str, Any]], dict[str, Any]], timeout: float
    ) -> dict[str, Any]:
        """Returns the new `/config`. A damaged one is offered to `change` as empty.

        Raises `ConfigError` for new problems in it, `ConfigMissing` or `ConfigConflict`.
        """
        deadline = now() + timeout
        cluster = await self.read(timeout)
        if not cluster.revision_of(CONFIG):
            raise ConfigMissing(f"etcd has no {self.prefix}{CONFIG}: no leader has written it yet")
        wanted = change(deepcopy(dict(cluster.config or {})))
        if problems := await asyncio.to_thread(problems_in, wanted, cluster.config):
            raise ConfigError(problems)
        if cluster.config is not None and encode(CONFIG, wanted) == encode(CONFIG, cluster.config):
            return wanted
        after = await self.write(cluster.unchanged(CONFIG), {CONFIG: wanted}, deadline - now())
        # The value tells, since of two copies of one transaction the loser may answer first.
        if encode(CONFIG, after.config or {}) != encode(CONFIG, wanted):
            raise ConfigConflict("somebody else has just changed the configuration; try again")
        return wanted

    def _operation(self, key: str, value: object) -> Put | Delete:
        if value is None:
            return Delete(self.prefix + key)
        if isinstance(value, Leased):
            return Put(self.prefix + key, encode(key, value.value), value.lease)
        return Put(self.prefix + key, encode(key, value))
