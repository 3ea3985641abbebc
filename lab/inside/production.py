"""The workloads of a production stand. They run on each node's loopback, so that they go on
writing to a primary that is cut off, and fill its fork.
"""

import random
import time
from collections.abc import Callable

from lab.inside.common import LOOPBACK, emit, now, settings, ticks
from lab.inside.link import Link

_TICK_PERIOD_S = 0.1
# With the other writes a segment takes over 10 s to fill. Any faster, and the delayed standby
# would always find its next segment in the archive, and never stream.
_TICK_BYTES = 115_000
_UPDATE_PERIOD_S = 0.1
_UPDATED_ROWS = 15
_POISONED_ROWS = 400
_READ_PERIOD_S = 0.05
_IDLE_S = 0.5
_NEWEST_IDS = b"""
SELECT json_agg(id) FROM (
  SELECT id FROM lab_writes WHERE id < 1000000000 AND NOT pg_is_in_recovery()
  ORDER BY id DESC LIMIT 10) newest
"""


def _repeat(link: Link, period_s: float, sql: bytes, *arguments: object) -> None:
    for _ in ticks(period_s):
        if not (link.open() and link.ask(sql, *arguments)):
            time.sleep(_IDLE_S)


def tick(node: str) -> None:
    link = Link(LOOPBACK, options="-c synchronous_commit=local")
    _repeat(link, _TICK_PERIOD_S, b"SELECT to_json(lab_tick($1))", _TICK_BYTES)


def update(node: str) -> None:
    _repeat(Link(LOOPBACK), _UPDATE_PERIOD_S, b"SELECT to_json(lab_update($1))", _UPDATED_ROWS)


def poison(node: str) -> None:
    link = Link(LOOPBACK)
    for _ in ticks(_IDLE_S):
        if link.open():
            link.tell(f"CALL lab_poison({_POISONED_ROWS}, {random.uniform(0.5, 4):.2f})")


def report(node: str) -> None:
    link = Link(LOOPBACK, application_name="lab-report")
    while True:
        time.sleep(random.uniform(5, 20))
        if link.open():
            link.ask(b"SELECT to_json(lab_report($1))", random.uniform(2, 6))


def read_newest(node: str) -> None:
    """Reports the outside client's rows that a primary shows, each when it is first seen."""
    link, known = Link(LOOPBACK), set[int]()
    for _ in ticks(_READ_PERIOD_S):
        opened, sent = link.open(), now()
        if not (opened and (ids := link.ask(_NEWEST_IDS))):
            time.sleep(3 * _READ_PERIOD_S)
        elif new := set(ids) - known:
            emit("seen", sent, end=now(), node=node, ids=sorted(new))
            known = set(ids)


def read_age(node: str) -> None:
    link, last = Link(LOOPBACK), None
    for _ in ticks(_IDLE_S):
        if link.open() and (row := link.ask(b"SELECT lab_age()")) and row[0] != last:
            last, age, copied = row
            emit("age", now(), node=node, seconds=age, copied=copied)


def jobs(node: str) -> list[Callable[[str], None]]:
    if node == settings()["delayed"]:
        return [read_age, report]
    return [tick, update, poison, report, read_newest]
