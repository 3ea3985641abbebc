"""Delays a port's traffic in user space, since not every kernel has netem.

Usage: delay serve LISTEN_PORT HOST PORT SECONDS JITTER
       delay link HOST SECONDS JITTER LISTEN_PORT_OFFSET PORT...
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

Pace = tuple[float, float]  # seconds and jitter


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


async def _relay(listen_port: int, host: str, port: int, there: Pace, back: Pace) -> None:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            replies, requests = await asyncio.open_connection(host, port)
            await asyncio.gather(_pump(reader, requests, *there), _pump(replies, writer, *back))
        writer.close()

    await asyncio.start_server(relay, host, listen_port)


async def serve(listen_port: str, host: str, port: str, seconds: str, jitter: str) -> None:
    await _relay(int(listen_port), host, int(port), (0, 0), (float(seconds), float(jitter)))
    print("ready", flush=True)
    await asyncio.sleep(_LIFETIME_S)


async def link(host: str, seconds: str, jitter: str, offset: str, *ports: str) -> None:
    """Half of the delay each way."""
    half = float(seconds) / 2, float(jitter) / 2
    for port in map(int, ports):
        await _relay(port + int(offset), host, port, half, half)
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
    elif sys.argv[1] == "link":
        asyncio.run(link(*sys.argv[2:]))
    else:
        measure(*sys.argv[2:])
