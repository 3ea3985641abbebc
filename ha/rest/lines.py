"""The connections that carry heartbeats to one member.

They speak the little HTTP that a heartbeat needs: a general client costs several times the CPU.
"""

import asyncio
import re
import ssl
from collections import deque
from collections.abc import Mapping
from urllib.parse import urlsplit

from ha.rest.names import Names
from ha.rest.wire import HEARTBEAT_PATH, MAX_BODY

KEPT_OPEN = 8

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,9})\r\n", re.IGNORECASE)


class _Line(asyncio.Protocol):
    """One request at a time, so that a reply can only be to the last one."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._received = b""
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None

    def ask(self, request: bytes) -> asyncio.Future[tuple[int, bytes]]:
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._reply is None or self._reply.done() or len(self._received) > MAX_BODY:
            self.transport.abort()
            return
        head, complete, body = self._received.partition(b"\r\n\r\n")
        if not complete:
            return
        status, length = _STATUS.match(head), _LENGTH.search(head + complete)
        expected = int(length[1]) if length else 0
        if status is None or len(body) > expected:
            self.transport.abort()
        elif len(body) == expected:
            self._received = b""
            self._reply.set_result((int(status[1]), body))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(exc or ConnectionError("no usable reply"))


class Lines:
    """Used in turn. One that waits for a lost packet is not idle, so it delays nothing."""

    def __init__(
        self, api_url: str, headers: Mapping[str, str], tls: ssl.SSLContext, names: Names
    ) -> None:
        parts = urlsplit(api_url)
        self._tls = tls if parts.scheme == "https" else None
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        fields = {"Host": parts.netloc.rpartition("@")[2], **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self._head = f"POST {HEARTBEAT_PATH} HTTP/1.1\r\n{lines}".encode()
        self._names = names
        self._idle: deque[_Line] = deque()
        self._busy = 0
        self._opened = 0

    async def post(self, body: bytes) -> tuple[int, bytes]:
        """Returns the reply's status and body. The caller sets the deadline."""
        line = self._next_idle()
        self._busy += 1
        try:
            line = line or await self._open()
            reply = await line.ask(
                b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body)
            )
        except BaseException:
            if line:
                line.transport.abort()  # a late reply must not pass for the next promise
            raise
        finally:
            self._busy -= 1
        self._idle.append(line)
        if len(self._idle) > KEPT_OPEN:
            self._idle.popleft().transport.abort()
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _next_idle(self) -> _Line | None:
        while self._idle and len(self._idle) + self._busy >= KEPT_OPEN:
            line = self._idle.popleft()
            if not line.transport.is_closing():
                return line
        return None

    async def _open(self) -> _Line:
        addresses = await self._names.resolve(self._host)
        self._opened += 1
        first = self._opened % len(addresses)  # a name's first address may be a silent one
        *others, last = addresses[first:] + addresses[:first]
        for address in others:
            try:
                return await self._connect(address)
            except OSError:
                continue
        return await self._connect(last)

    async def _connect(self, address: str) -> _Line:
        transport, line = await asyncio.get_running_loop().create_connection(
            _Line,
            address,
            self._port,
            ssl=self._tls,
            server_hostname=self._host if self._tls else None,
        )
        line.transport = transport
        return line
