"""The few etcd operations that the agent needs, on whichever member answers first.

Any request may reach etcd more than once, and a copy may be applied after the call has ended.
"""

import asyncio
import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NoReturn, Self, TypeVar

from ha.clock import now
from ha.config.model import EtcdConfig
from ha.etcd.errors import EtcdError, EtcdRefused, LeaseGone
from ha.etcd.gateway import Gateway, Json, Member, expecting_etcd
from ha.etcd.hedge import Hedge

__all__ = [
    "Delete",
    "EndpointHealth",
    "EtcdClient",
    "EtcdError",
    "EtcdRefused",
    "KeyValue",
    "LeaseGone",
    "Listing",
    "Put",
    "TxnResult",
]

T = TypeVar("T")

_WATCH_LIFE_S = 30.0  # a dead connection looks like a quiet cluster, so none is kept for long
_WATCH_OPEN_S = 2.0
_WATCH_PAUSE_S = 0.05
_WATCH_LONGEST_PAUSE_S = 1.0


@dataclass(frozen=True, slots=True)
class KeyValue:
    key: str
    value: bytes
    mod_revision: int
    lease: int


@dataclass(frozen=True, slots=True)
class Listing:
    revision: int
    values: tuple[KeyValue, ...]
    cluster_id: int


@dataclass(frozen=True, slots=True)
class Put:
    key: str
    value: bytes
    lease: int = 0


@dataclass(frozen=True, slots=True)
class Delete:
    key: str


@dataclass(frozen=True, slots=True)
class TxnResult:
    succeeded: bool  # of the copy that answered first; another copy may have been the one applied
    listing: Listing


@dataclass(frozen=True, slots=True)
class EndpointHealth:
    url: str
    reachable: bool
    is_leader: bool = False
    has_leader: bool = False
    version: str = ""
    db_size: int = 0  # bytes
    alarms: tuple[str, ...] = ()
    latency: float | None = None  # seconds
    error: str | None = None


class EtcdClient:
    """An async context manager. Calls raise `EtcdError` when `timeout` seconds have passed."""

    def __init__(self, config: EtcdConfig) -> None:
        self._config = config
        self._preferred = 0
        self._preference_changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._gateway = Gateway(self._config)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._gateway.close()

    async def read(self, prefix: str, timeout: float) -> Listing:
        """Linearizable: it shows every write that had ended when the call began."""
        hedge = self._hedge("kv/range", _range(prefix), lambda reply: _listing(reply, reply))
        return await self._run(hedge, timeout)

    async def transact(
        self,
        expect: Mapping[str, int],
        changes: Sequence[Put | Delete],
        prefix: str,
        timeout: float,
    ) -> TxnResult:
        """Applies `changes` if each key has the expected `mod_revision` (0: absent).

        Either way the result lists `prefix` as it was right afterwards. The changes are applied
        at most once only if they alter a compared key.
        """
        if not changes:
            raise ValueError("a transaction without changes may be answered from stale data")
        listing = {"request_range": _range(prefix)}
        body = {
            "compare": [
                {"key": _key(key), "target": "MOD", "result": "EQUAL", "mod_revision": str(at)}
                for key, at in expect.items()
            ],
            "success": [*map(_operation, changes), listing],
            "failure": [listing],
        }
        hedge = self._hedge("kv/txn", body, _txn_result, writes=True)
        try:
            return await self._run(hedge, timeout)
        except EtcdRefused as refusal:
            if hedge.copies_in_doubt:
                raise EtcdError(f"{refusal}, but another copy may have been applied") from refusal
            if "space exceeded" in str(refusal):  # etcd applies the write that crosses its quota
                raise EtcdError(f"{refusal}, though this write may have been applied") from refusal
            raise

    async def grant(self, ttl: int, timeout: float) -> int:
        """Returns the id of a new lease."""
        lease = secrets.randbelow(2**63 - 1) + 1  # chosen here, so that copies make one lease
        body = {"ID": str(lease), "TTL": str(ttl)}
        try:
            await self._run(self._hedge("lease/grant", body, dict, writes=True), timeout)
        except EtcdRefused as refusal:
            if "lease already exists" not in str(refusal):
                raise
        return lease

    async def keep_alive(self, lease: int, timeout: float) -> int:
        """Returns the lease's full ttl, or raises `LeaseGone`.

        A Raft leader that is cut off still answers for a while: confirm with `read`.
        """
        ttl = await self._run(self._hedge("lease/keepalive", {"ID": str(lease)}, _ttl), timeout)
        if ttl <= 0:
            raise LeaseGone(f"etcd lease {lease:x} is gone")
        return ttl

    async def revoke(self, lease: int, timeout: float) -> None:
        """Ends the lease and deletes its keys. One that is already gone is no error."""
        with suppress(LeaseGone):
            body = {"ID": str(lease)}
            await self._run(self._hedge("lease/revoke", body, dict, writes=True), timeout)

    async def watch(self, prefix: str, wake: Callable[[], None]) -> NoReturn:
        """Calls `wake` whenever something under `prefix` may have changed.

        Each connection watches from the present, which no compaction can overtake, and begins
        with a call to `wake` that covers whatever was missed before it.
        """
        failures = 0
        while True:
            members = self._members()
            member = members[failures % len(members)]
            moved = asyncio.create_task(self._preference_changed.wait())
            stream = asyncio.create_task(self._watch_member(member, prefix, wake))
            tokens = asyncio.create_task(self._keep_token_fresh(prefix))
            try:
                await asyncio.wait(
                    [moved, stream], timeout=_WATCH_LIFE_S, return_when=asyncio.FIRST_COMPLETED
                )
                failures = failures + 1 if stream.done() and not stream.result() else 0
            finally:
                for task in (moved, stream, tokens):
                    task.cancel()
            await asyncio.sleep(min(_WATCH_PAUSE_S * (1 + failures), _WATCH_LONGEST_PAUSE_S))

    async def health(self, timeout: float) -> list[EndpointHealth]:
        """Asks every member once, in the order of the configuration."""
        return await asyncio.gather(*(self._health(m, timeout) for m in self._gateway.members))

    def _members(self) -> tuple[Member, ...]:
        members = self._gateway.members
        return members[self._preferred :] + members[: self._preferred]

    def _hedge(
        self, path: str, body: Json, parse: Callable[[Json], T], *, writes: bool = False
    ) -> Hedge[T]:
        async def send(member: Member) -> T:
            reply = await self._gateway.call(member, path, body)
            with expecting_etcd():
                return parse(reply)

        return Hedge(self._gateway, self._members(), send, writes=writes)

    async def _run(self, hedge: Hedge[T], timeout: float) -> T:
        try:
            return await hedge.run(timeout)
        finally:
            if hedge.answered_by not in (None, self._members()[0]):
                self._preferred = self._gateway.members.index(hedge.answered_by)
                self._preference_changed.set()
                self._preference_changed = asyncio.Event()

    async def _watch_member(self, member: Member, prefix: str, wake: Callable[[], None]) -> bool:
        """Returns whether the watch was ever established."""
        established = False
        request = {"create_request": _range(prefix)}
        with suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(_WATCH_OPEN_S) as opening:
                await self._touch(member, prefix)  # a watch does not say when its token is stale
                async with aclosing(self._gateway.stream(member, "watch", request)) as replies:
                    async for reply in replies:
                        if reply.get("canceled"):
                            break
                        established = True
                        opening.reschedule(None)
                        wake()
        return established

    async def _keep_token_fresh(self, prefix: str) -> None:
        """A member forgets a token that it does not see, and a failover is no time to log in."""
        if self._config.login:
            await asyncio.sleep(_WATCH_OPEN_S)
            touches = (self._touch(member, prefix) for member in self._gateway.members)
            await asyncio.gather(*touches, return_exceptions=True)

    async def _touch(self, member: Member, prefix: str) -> None:
        await self._gateway.call(member, "kv/range", {"key": _key(prefix), "serializable": True})

    async def _health(self, member: Member, timeout: float) -> EndpointHealth:
        try:
            async with asyncio.timeout(timeout):
                try:
                    return await self._status(member)
                except EtcdRefused as refusal:
                    if "permission denied" not in str(refusal):
                        raise
                    return await self._alarms(member)
        except TimeoutError:
            return EndpointHealth(member.url, False, error=f"no answer in {timeout:.3g} s")
        except EtcdError as error:
            return EndpointHealth(member.url, isinstance(error, EtcdRefused), error=str(error))

    async def _status(self, member: Member) -> EndpointHealth:
        await self._gateway.call(member, "maintenance/status", {})
        sent = now()  # time a second request, which need not connect or log in
        status = await self._gateway.call(member, "maintenance/status", {})
        with expecting_etcd():
            return _endpoint_health(member.url, status, now() - sent)

    async def _alarms(self, member: Member) -> EndpointHealth:
        """Many releases of 3.6 tell only root their status. This answer needs a quorum."""
        sent = now()
        reply = await self._gateway.call(member, "maintenance/alarm", {"action": "GET"})
        with expecting_etcd():
            alarms = tuple(sorted({str(item["alarm"]) for item in reply.get("alarms", ())}))
        return EndpointHealth(
            member.url, reachable=True, has_leader=True, alarms=alarms, latency=now() - sent
        )


def _key(key: str) -> str:
    return b64encode(key.encode()).decode()


def _range(prefix: str) -> Json:
    start = prefix.encode()
    end = start[:-1] + bytes([start[-1] + 1])  # UTF-8 has no byte 0xff, so this cannot overflow
    return {"key": _key(prefix), "range_end": b64encode(end).decode()}


def _operation(change: Put | Delete) -> Json:
    if isinstance(change, Delete):
        return {"request_delete_range": {"key": _key(change.key)}}
    value = b64encode(change.value).decode()
    return {"request_put": {"key": _key(change.key), "value": value, "lease": str(change.lease)}}


def _listing(reply: Json, found: Json) -> Listing:
    values = tuple(
        KeyValue(
            key=b64decode(item["key"], validate=True).decode(errors="replace"),
            value=b64decode(item.get("value", ""), validate=True),
            mod_revision=int(item["mod_revision"]),
            lease=int(item.get("lease", 0)),
        )
        for item in found.get("kvs", ())
    )
    return Listing(int(reply["header"]["revision"]), values, int(reply["header"]["cluster_id"]))


def _txn_result(reply: Json) -> TxnResult:
    found = reply["responses"][-1]["response_range"]
    return TxnResult(reply.get("succeeded") is True, _listing(reply, found))


def _ttl(reply: Json) -> int:
    return int(reply.get("TTL", 0))


def _endpoint_health(url: str, status: Json, latency: float) -> EndpointHealth:
    return EndpointHealth(
        url,
        reachable=True,
        is_leader=status.get("leader") == status["header"]["member_id"],
        has_leader=int(status.get("leader", 0)) != 0,
        version=str(status["version"]),
        db_size=int(status.get("dbSize", 0)),
        alarms=tuple(sorted(set(re.findall(r"alarm:(\w+)", " ".join(status.get("errors", ())))))),
        latency=latency,
    )
