"""Single requests to single members over etcd's JSON gateway, and the login they need."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from ha.clock import now
from ha.config.model import EtcdConfig, Login
from ha.etcd.errors import EtcdError, EtcdRefused, EtcdUnreachable, LeaseGone
from ha.tls import client_context

Json = dict[str, Any]

REPLY_LIMIT_BYTES = 16 * 2**20
_IDLE_CONNECTION_S = 60
_LOGIN_PATIENCE_S = 0.5  # a login that has taken longer may have gone to a dead member
_LOGIN_TIMEOUT_S = 10.0
_DOUBT_TOKEN_AFTER_S = 2.0
_FINISH_WITHIN_S = 1.0
# gRPC's InvalidArgument, NotFound, PermissionDenied, ResourceExhausted, FailedPrecondition and
# OutOfRange. Some messages with those codes speak of one member only, so another may accept.
_REFUSAL_CODES = (3, 5, 7, 8, 9, 11)
_MEMBER_TROUBLE = ("too many requests", "not supported for learner", "not capable")
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")


@dataclass(slots=True, eq=False)
class Member:
    url: str
    raft_term: int = 0  # as of its last reply
    token_doubted: float = float("-inf")


class Gateway:
    def __init__(self, config: EtcdConfig) -> None:
        self.members = tuple(Member(url) for url in config.urls)
        self._login = config.login
        self._token: str | None = None  # empty once etcd has said that it needs none
        self._logins: set[asyncio.Task[None]] = set()
        self._login_started = 0.0
        self._waiting_for_login = 0
        self._finishing: set[asyncio.Task[None]] = set()
        self.unanswered_since: float | None = None  # kept by `Hedge`, across requests
        secure = any(url.startswith("https:") for url in config.urls)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=client_context(config.tls) if secure else True,
                limit=0,  # requests stuck on one member must not queue those for another
                keepalive_timeout=_IDLE_CONNECTION_S,
            ),
            timeout=aiohttp.ClientTimeout(),  # every caller has its own deadline
        )

    async def close(self) -> None:
        for task in (*self._logins, *self._finishing):
            task.cancel()
        await self._session.close()

    @property
    def logging_in(self) -> bool:
        """Requests wait for a login that is not yet overdue."""
        return self._waiting_for_login > 0 and not self._login_overdue()

    def _login_overdue(self) -> bool:
        return now() - self._login_started >= _LOGIN_PATIENCE_S * len(self._logins) ** 2

    def let_finish(self, request: asyncio.Task[None]) -> None:
        """Cancelling closes the connection, and TLS handshakes would slow a slow etcd further."""
        self._finishing.add(request)
        request.add_done_callback(self._finishing.discard)
        asyncio.get_running_loop().call_later(_FINISH_WITHIN_S, request.cancel)

    async def call(self, member: Member, path: str, body: Json) -> Json:
        """Sends one request, logging in first if the token is missing or has expired."""
        if self._login and self._token is None:
            await self._log_in(member, self._login)
        token = self._token
        doubt = asyncio.get_running_loop().call_later(
            _DOUBT_TOKEN_AFTER_S, self._doubt_token, member, token
        )
        try:
            return await self._exchange(member, path, body, token)
        except EtcdError as error:
            if not self._login or not _mentions(str(error), _STALE_TOKEN):
                raise
        finally:
            doubt.cancel()
        if self._token == token:
            await self._log_in(member, self._login)
        return await self._exchange(member, path, body, self._token)

    async def stream(self, member: Member, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """Yields replies until the member ends the stream or finds itself without a leader."""
        headers = {"Grpc-Metadata-Hasleader": "true"}
        async with self._post(member, path, body, self._token, headers) as response:
            async for line in response.content:
                yield _decode(member, response.status, line)

    def _doubt_token(self, member: Member, token: str | None) -> None:
        """A simple token names a Raft index, and a member waits in silence until it gets there.

        One that was restored from a snapshot, or built anew, may never.
        """
        rested = now() > member.token_doubted + _LOGIN_TIMEOUT_S
        if self._login and token and token == self._token and rested:
            member.token_doubted = now()
            self._start_login(member, self._login)

    async def _log_in(self, member: Member, login: Login) -> None:
        # Checking a password costs etcd about 100 ms of CPU, even if the caller has left, and
        # enough retries would keep it from ever answering one. So requests share a login, it runs
        # to its end, and each further one waits longer.
        if self._login_overdue():
            self._start_login(member, login)
        self._waiting_for_login += 1
        try:
            done, _ = await asyncio.wait(self._logins, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiting_for_login -= 1
        done.pop().result()

    def _start_login(self, member: Member, login: Login) -> None:
        self._login_started = now()
        started = asyncio.create_task(self._fetch_token(member, login))
        self._logins.add(started)
        started.add_done_callback(self._forget_login)

    def _forget_login(self, login: asyncio.Task[None]) -> None:
        self._logins.discard(login)
        if not login.cancelled():
            login.exception()  # nobody may be waiting for it any more

    async def _fetch_token(self, member: Member, login: Login) -> None:
        body = {"name": login.username, "password": login.password or ""}
        try:
            async with asyncio.timeout(_LOGIN_TIMEOUT_S):
                reply = await self._exchange(member, "auth/authenticate", body, None)
        except TimeoutError:
            raise EtcdError("no answer to the login") from None
        except EtcdRefused as refusal:
            if "authentication is not enabled" not in str(refusal):
                raise
            self._token = ""
        else:
            with expecting_etcd():
                self._token = str(reply["token"])

    async def _exchange(self, member: Member, path: str, body: Json, token: str | None) -> Json:
        async with self._post(member, path, body, token, {}) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > REPLY_LIMIT_BYTES:
                    raise EtcdError(f"the reply is larger than {REPLY_LIMIT_BYTES} bytes")
            return _decode(member, response.status, bytes(content))

    @asynccontextmanager
    async def _post(
        self, member: Member, path: str, body: Json, token: str | None, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(
                f"{member.url}/v3/{path}",
                json=body,
                headers=headers | ({"Authorization": token} if token else {}),
                allow_redirects=False,
            ) as response:
                yield response
        except aiohttp.ClientConnectorError as error:
            raise EtcdUnreachable(f"cannot connect: {error.os_error}") from error
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            raise EtcdError(str(error) or type(error).__name__) from error


@contextmanager
def expecting_etcd() -> Iterator[None]:
    """Turns the failure to find one's way through a reply into an `EtcdError`."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise EtcdError(f"malformed reply: {error!r:.100}") from error


def _decode(member: Member, status: int, content: bytes) -> Json:
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        raise EtcdError(f"HTTP {status} without JSON: {content[:200]!r}") from None
    with expecting_etcd():
        if status != 200 or "error" in reply:
            raise _failure(reply["error"] if isinstance(reply.get("error"), dict) else reply)
        result: Json = reply.get("result", reply)  # streams wrap each of their replies
        # The gateway omits zeros, so only the header tells an empty answer from a stranger's.
        member.raft_term = int(result["header"].get("raft_term", 0))
        return result


def _failure(details: Json) -> EtcdError:
    message = str(details["message"])[:300]
    if "requested lease not found" in message:
        return LeaseGone(message)
    definite = (
        details.get("grpc_code", details.get("code")) in _REFUSAL_CODES
        and message.startswith("etcdserver:")
        and not _mentions(message, _MEMBER_TROUBLE)
    )
    return EtcdRefused(message) if definite else EtcdError(message)


def _mentions(message: str, phrases: tuple[str, ...]) -> bool:
    return any(phrase in message for phrase in phrases)
