"""The workloads. Each prints one event per operation, and runs until SIGTERM or its time limit.

Usage: clients SECONDS WORKLOAD [NODE]
"""

import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from http.client import HTTPException

from lab.inside import production
from lab.inside.common import LOOPBACK, emit, now, settings, ticks
from lab.inside.link import Link
from lab.inside.rest import call
from lab.inside.writer import Writer

OUTSIDE_PERIOD_S = 0.02
INSIDE_PERIOD_S = 0.5
PROBE_PERIOD_S = 0.01
BANK_PERIOD_S = 0.1
PREPARED_PERIOD_S = 1
FIRST_IDS = {"inside": 10**9, "libpq": 2 * 10**9, "haproxy": 3 * 10**9, "prepared": 4 * 10**9}
BANK_TOTAL = 1000


def probe(node: str) -> None:
    link, last = Link(LOOPBACK, options="-c synchronous_commit=local"), ""
    for _ in ticks(PROBE_PERIOD_S):
        opened = link.open()
        sent, taken = now(), link.ask(b"SELECT to_json(lab_probe($1))", node)
        outcome = "acknowledged" if taken else "unknown" if opened and taken is None else "failed"
        if outcome != last or outcome == "acknowledged":
            emit("probe", sent, end=now(), node=node, outcome=outcome)
        last = outcome
        if not opened:  # each attempt makes a server that is shutting down fork
            time.sleep(2 * PROBE_PERIOD_S)


def transfer(node: str) -> None:
    link = Link(node)
    for _ in ticks(BANK_PERIOD_S):
        if link.open():
            payer, payee = random.sample(range(1, 11), 2)
            link.ask(
                b"SELECT to_json(lab_transfer($1, $2, $3))", payer, payee, random.randint(1, 20)
            )


def audit(node: str) -> None:
    link = Link(node)
    sql = b"""SELECT json_build_array(pg_is_in_recovery(), sum(balance), (TABLE lab_counter))
              FROM lab_accounts"""
    for _ in ticks(BANK_PERIOD_S):
        sent = now()
        if link.open() and (row := link.ask(sql)):
            standby, total, counter = row
            emit("bank", sent, end=now(), node=node, total=total, expected=BANK_TOTAL)
            if not standby:
                emit("read", sent, end=now(), node=node, client="outside", value=counter)


def check_health(node: str) -> None:
    """Asks for `/primary` as a load balancer does, and then whether PostgreSQL agrees."""
    link, last = Link(node), None
    for _ in ticks(PROBE_PERIOD_S):
        sent = now()
        try:
            status = call(node, "GET", "/primary", timeout_s=2)[0]
        except (OSError, HTTPException):
            status = 0
        standby = link.ask(b"SELECT to_json(pg_is_in_recovery())") if link.open() else None
        if (status, standby) != last:
            emit("health", sent, end=now(), node=node, status=status, in_recovery=standby)
        last = status, standby


def main(seconds: str, workload: str, node: str = "") -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    watched = workload == "outside" and settings()["production"]
    writer = Writer(workload, FIRST_IDS.get(workload, 1), watched)
    nodes = settings()["nodes"]
    any_primary = Link(",".join(nodes), target_session_attrs="read-write", keepalives_idle=2)
    proxied = Link("proxy", keepalives=0, tcp_user_timeout=0)  # HAProxy alone must move it
    jobs: dict[str, list[tuple[Callable[..., None], tuple[object, ...]]]] = {
        "outside": [(writer.write_to, (name, Link(name), OUTSIDE_PERIOD_S)) for name in nodes],
        "inside": [(writer.write_to, (node, Link(LOOPBACK), INSIDE_PERIOD_S))],
        "libpq": [(writer.write_to, (None, any_primary, OUTSIDE_PERIOD_S))],
        "haproxy": [(writer.write_to, (None, proxied, OUTSIDE_PERIOD_S))],
        "health": [(check_health, (name,)) for name in nodes],
        "probe": [(probe, (node,))],
        "bank": [(job, (name,)) for name in nodes for job in (transfer, audit)],
        "production": [(job, (node,)) for job in production.jobs(node)],
        "prepared": [
            (writer.prepare_on, (n, Link(n, application_name="lab-prepared"), PREPARED_PERIOD_S))
            for n in nodes
        ],
    }
    for job, arguments in jobs[workload]:
        threading.Thread(target=job, args=arguments, daemon=True).start()
    signal.sigtimedwait([signal.SIGTERM], float(seconds))
    writer.end()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
