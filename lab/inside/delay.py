"""Delays a port's replies in user space, since not every kernel has netem.

Usage: delay serve LISTEN_PORT HOST PORT SECONDS JITTER
       delay measure HOST PORT
"""

import asyncio
import random
import socket
import sys
from contextlib import suppress

from lab.inside.common import now

_LIFETIME_S = 3600
_QUEUED_CHUNKS = 256
# PostgreSQL answers this request for TLS, and a web server or etcd objects to it.
_KNOCK = b"\0\0\0\x08\x04\xd2\x16/" + b" x\r\n\r\n" * 4


async def _pump(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, seconds: float, jitter: float
) -> None:
    queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_QUEUED_CHUNKS)

    async def deliver() -> None:
        while True:
            due, chunk = await queue.get()
            await asyncio.sleep(due - now())
            if not chunk:
                return
            sink.write(chunk)
            await sink.drain()

    with suppress(ExceptionGroup):  # either end may break
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(deliver())
            chunk = b"?"
            while chunk:
                chunk = await source.read(65536)
                await queue.put((now() + seconds + random.uniform(0, jitter), chunk))
    sink.close()


async def serve(listen_port: str, host: str, port: str, seconds: str, jitter: str) -> None:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            replies, requests = await asyncio.open_connection(host, int(port))
            await asyncio.gather(
                _pump(reader, requests, 0, 0), _pump(replies, writer, float(seconds), float(jitter))
            )
        writer.close()

    await asyncio.start_server(relay, host, int(listen_port))
    print("ready", flush=True)
    await asyncio.sleep(_LIFETIME_S)


def measure(host: str, port: str) -> None:
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        began = now()
        connection.sendall(_KNOCK)
        with suppress(ConnectionResetError):
            connection.recv(1)
        print(now() - began)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(serve(*sys.argv[2:]))
    else:
        measure(*sys.argv[2:])
