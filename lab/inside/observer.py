"""Watches etcd and every PostgreSQL for as long as the cluster lives.

It prints each change, and the whole present ten times a second. It uses the `etcd3`
package, so that the judge and the judged share no client.
"""

import threading
import time
from contextlib import suppress
from typing import Any

import etcd3  # type: ignore[import-untyped]

from lab.inside.common import TLS, emit, now, settings
from lab.inside.link import Link

_PRESENT_PERIOD_S = 0.1
_CLOSELY_S = 0.02  # while the moment of a change is a figure
_LOOSELY_S = 0.1
_SAME_RENEWAL_S = 0.2
_ROLE = b"""
SELECT json_build_array(
       CASE WHEN NOT pg_is_in_recovery() THEN 'primary'
            WHEN status = 'streaming' THEN 'streaming' ELSE 'standby' END,
       CASE WHEN pg_is_in_recovery() THEN received_tli
            ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int END,
       (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
             ELSE pg_current_wal_lsn() END - '0/0'))
FROM pg_stat_get_wal_receiver()
"""


class Observer:
    def __init__(self) -> None:
        self.lab = settings()
        self.lock = threading.Lock()
        self.pause = 2 if self.lab["tls"] else 0.1  # each login costs etcd a tenth of a second
        self.revision = 0
        self.keys: dict[str, str] = {}
        self.lease = 0
        self.expires: float | None = None
        self.etcd_seen = float("-inf")
        self.roles: dict[str, dict[str, Any]] = {}

    def connect(self, host: str) -> Any:
        secure = {}
        if self.lab["tls"]:
            files = {"ca_cert": "ca.crt", "cert_cert": "node.crt", "cert_key": "node.key"}
            secure = {option: str(TLS / name) for option, name in files.items()}
            secure |= {"user": "root", "password": self.lab["password"]}
        options = [("grpc.dns_resolver", "native"), ("grpc.use_local_subchannel_pool", 1)]
        return etcd3.client(host, timeout=1 + self.pause, grpc_options=options, **secure)

    def follow_keys(self, host: str) -> None:
        """One thread for each member: whichever hears of a revision first reports it."""
        while True:
            # The package raises a different class for almost every way in which etcd can fail.
            with suppress(Exception), self.connect(host) as client:
                changed = threading.Event()
                client.add_watch_prefix_callback(self.lab["prefix"], lambda _, e=changed: e.set())
                for _ in range(300):  # a watch that went silent is replaced in time
                    changed.clear()
                    self.note_keys(client.get_prefix_response(self.lab["prefix"]))
                    changed.wait(0.5)
            time.sleep(self.pause)

    def note_keys(self, listing: Any) -> None:
        with self.lock:
            self.etcd_seen = now()
            if listing.header.revision <= self.revision:
                return
            self.revision = listing.header.revision
            found = {kv.key.decode().removeprefix(self.lab["prefix"]): kv for kv in listing.kvs}
            keys = {key: kv.value.decode(errors="replace") for key, kv in found.items()}
            for key in sorted(keys.keys() | self.keys.keys()):
                if keys.get(key) != self.keys.get(key):
                    emit("key", now(), key=key, value=keys.get(key), revision=self.revision)
            self.keys = keys
            self.lease = found["leader"].lease if "leader" in found else 0

    def follow_lease(self) -> None:
        """etcd tells whole seconds, so the moment at which they change dates the renewal."""
        renewed = float("-inf")
        while True:
            for host in self.lab["etcd"]:
                with suppress(Exception), self.connect(host) as client:
                    last = (0, 0)
                    while True:
                        # Under a peer lease, no failover waits for this one.
                        period = (
                            _LOOSELY_S if "peer_lease" in self.keys.get("sync", "") else _CLOSELY_S
                        )
                        time.sleep(period)
                        lease, leader = self.lease, self.keys.get("leader")
                        if not lease:
                            self.expires = None
                            continue
                        info = client.get_lease_info(lease)
                        t = now() - period / 2
                        if lease == last[0] and last[1] != info.TTL and info.TTL >= 0:
                            self.expires = t + min(info.TTL + 1, info.grantedTTL)
                            if self.expires - info.grantedTTL > renewed + _SAME_RENEWAL_S:
                                renewed = self.expires - info.grantedTTL
                                emit("renewal", renewed, node=leader)
                        elif lease != last[0]:
                            self.expires, renewed = t + info.TTL, float("-inf")
                        elif self.expires is not None:
                            self.expires = max(self.expires, t + info.TTL)
                        last = lease, info.TTL
                time.sleep(self.pause)

    def follow_role(self, node: str) -> None:
        link, last = Link(node, tcp_user_timeout=1000), None
        reached, moved = None, now()
        while True:
            row = link.ask(_ROLE) if link.open() else None
            role, timeline, position = row or ("down", None, None)
            if position not in (None, reached):
                reached, moved = position, now()
            seen = {"role": role, "timeline": timeline, "lsn": position, "moved": moved}
            self.roles[node] = seen | {"t": now()}
            if (role, timeline) != last:
                emit("role", now(), node=node, role=role, timeline=timeline)
            last = role, timeline
            time.sleep(_LOOSELY_S if role in ("primary", "streaming") else _LOOSELY_S / 2)

    def publish(self) -> None:
        while True:
            t = now()
            emit(
                "present",
                t,
                keys=self.keys,
                roles=dict(self.roles),
                lease_left=self.expires and self.expires - t,
                etcd_answers=t < self.etcd_seen + 2,
            )
            time.sleep(_PRESENT_PERIOD_S)


def main() -> None:
    observer = Observer()
    for job, names in ((observer.follow_keys, "etcd"), (observer.follow_role, "nodes")):
        for name in observer.lab[names]:
            threading.Thread(target=job, args=[name], daemon=True).start()
    threading.Thread(target=observer.follow_lease, daemon=True).start()
    observer.publish()


if __name__ == "__main__":
    main()
