"""Calls to other members' REST ports."""

import asyncio
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self
from urllib.parse import urljoin

import aiohttp
import orjson
from aiohttp.abc import AbstractResolver, ResolveResult

from ha.config.model import Config
from ha.core.actions import Call, CallFailsafe, Identify, Poll, SendHeartbeat
from ha.core.messages import FailsafeCall, Heartbeat, Report, Seal
from ha.core.promises import FailsafeAnswer
from ha.errors import HaError
from ha.etcd.fields import whole
from ha.rest import wire
from ha.rest.access import basic_auth
from ha.rest.lines import Lines
from ha.rest.names import Names
from ha.tls import client_context

_MAX_REPLY = 4 * wire.MAX_BODY  # a status lists every standby, slot and tag


class PeerError(HaError):
    """A member refused, did not answer in time, or gave an answer that cannot be used."""


class Peers:
    """An async context manager. Calls raise `PeerError` within their action's timeout."""

    def __init__(self, config: Config) -> None:
        self._names = Names()
        self._lines: dict[str, tuple[str, Lines]] = {}
        self.reload(config)

    def reload(self, config: Config) -> None:
        """Takes new credentials, and reads the certificates again."""
        ctl = config.ctl
        self._tls = client_context(ctl.tls, ctl.insecure)
        self._scope = config.scope
        self._headers = {"Content-Type": "application/json"}
        if ctl.login:
            self._headers["Authorization"] = basic_auth(ctl.login)
        self._close_lines()

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Resolver(self._names), use_dns_cache=False),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close_lines()
        await self._session.close()

    async def heartbeat(self, action: SendHeartbeat) -> None:
        """Returns only if the member promised."""
        with _failures_of(action):
            async with asyncio.timeout(action.timeout):
                lines = self._lines_to(action)
                status, body = await lines.post(self._addressed(action, action.heartbeat))
        if status != 204:
            raise _refusal(action, status, body)

    async def poll(self, action: Poll) -> Report:
        with _failures_of(action):
            if action.seal:
                request = self._addressed(action, action.seal)
                body, _ = await self._call(action, wire.SEAL_PATH, request)
                return wire.message_from(Report, orjson.loads(body))
        return await self.identify(action)

    async def identify(self, action: Identify | Poll) -> Report:
        with _failures_of(action):
            body, _ = await self._call(action, "", None)
            return wire.report_from_status(orjson.loads(body), self._scope, action.name)

    async def failsafe(self, action: CallFailsafe) -> int | None:
        """Returns only if the member accepted: with its position, if it gave one."""
        with _failures_of(action):
            request = self._addressed(action, action.call)
            body, headers = await self._call(action, "/failsafe", request)
            if body != FailsafeAnswer.ACCEPTED.value.encode():
                raise _refusal(action, 200, body)
            return whole(int(headers["lsn"]), "lsn") if "lsn" in headers else None

    def _addressed(self, action: Call, message: Heartbeat | Seal | FailsafeCall) -> bytes:
        """An address can pass to another node, whose word must not count for this one's."""
        return orjson.dumps({"scope": self._scope, "to": action.name, **wire.fields_of(message)})

    async def _call(
        self, action: Call, path: str, request: bytes | None
    ) -> tuple[bytes, Mapping[str, str]]:
        async with (
            asyncio.timeout(action.timeout),
            self._session.request(
                "POST" if request else "GET",
                urljoin(action.api_url, path),
                data=request,
                headers=self._headers if request else None,
                ssl=self._tls,
                allow_redirects=False,
            ) as reply,
        ):
            body = b""
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MAX_REPLY:
                    raise ValueError("it is too large")
        # As in Patroni, a status counts even when it comes as a failed health check.
        if reply.status != 200 and (request or reply.status != 503):
            raise _refusal(action, reply.status, body)
        return body, reply.headers

    def _lines_to(self, action: Call) -> Lines:
        api_url, lines = self._lines.get(action.name, ("", None))
        if lines is None or api_url != action.api_url:
            if lines:
                lines.close()
            lines = Lines(action.api_url, self._headers, self._tls, self._names)
            self._lines[action.name] = action.api_url, lines
        return lines

    def _close_lines(self) -> None:
        for _, lines in self._lines.values():
            lines.close()
        self._lines.clear()


class _Resolver(AbstractResolver):
    def __init__(self, names: Names) -> None:
        self._names = names

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in await self._names.resolve(host)
        ]

    async def close(self) -> None:
        """There is nothing to release."""


def _refusal(action: Call, status: int, body: bytes) -> PeerError:
    return PeerError(f"{action.name} answered {status} {body[:120].decode(errors='replace')!r}")


@contextmanager
def _failures_of(action: Call) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise PeerError(f"{action.name} did not answer in {action.timeout:g} s") from None
    except (OSError, aiohttp.ClientError) as error:
        raise PeerError(f"cannot reach {action.name}: {error}") from error
    except ValueError as error:
        raise PeerError(f"cannot use {action.name}'s answer: {error}") from error
