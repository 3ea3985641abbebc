"""Keeps the core's `Memory` on disk."""

from dataclasses import asdict

from ha.config.model import PostgresConfig
from ha.core.local import Memory, Takeover
from ha.postgres.datadir import recall, remember
from ha.postgres.files import read_file, remove_file, write_file
from ha.postgres.programs import PostgresError, reporting

FORMAT = 1
# Backup tools skip names that begin like this, so a restored or cloned directory lacks it.
_VOUCHER = "pgsql_tmp.ha-vouched"


def load(pg: PostgresConfig, name: str) -> Memory:
    saved = recall(pg)
    with reporting(f"read {pg.data_dir}"):
        vouched = read_file(pg.data_dir / _VOUCHER) == name
    takeover = Takeover(**saved["takeover"]) if saved.get("takeover") else None
    return Memory(vouched, saved.get("epoch", 0), saved.get("members", {}), takeover)


def save(pg: PostgresConfig, name: str, memory: Memory) -> None:
    if memory.vouched:
        with reporting(f"write to {pg.data_dir}"):
            write_file(pg.data_dir / _VOUCHER, name)
    saved = {"format": FORMAT, **asdict(memory)}
    del saved["vouched"]
    if not remember(pg, saved):
        raise PostgresError("cannot save the list of members")


def withdraw_voucher(pg: PostgresConfig) -> None:
    with reporting(f"write to {pg.data_dir}"):
        remove_file(pg.data_dir / _VOUCHER)
