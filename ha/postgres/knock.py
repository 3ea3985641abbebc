"""Finds out whether a member's PostgreSQL can be reached from here, without logging in."""

import asyncio
import struct
from contextlib import closing

from ha.postgres.conninfo import address

_SSL_REQUEST = struct.pack("!II", 8, 80877103)  # any server answers it, with one byte


async def answers(conn_url: str, timeout_s: float) -> bool:
    where = address(conn_url)
    try:
        async with asyncio.timeout(timeout_s):
            reader, writer = await asyncio.open_connection(where["host"], int(where["port"]))
            with closing(writer):
                writer.write(_SSL_REQUEST)
                return bool(await reader.read(1))
    except OSError:  # a timeout is one too
        return False
