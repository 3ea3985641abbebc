"""Sends copies of one request to etcd's members until one of them answers.

Each member has a lane. The first lane starts at once, and each of the others shortly after the
one before it, or as soon as that one fails. A lane then repeats the request, because a follower
forwards it to a Raft leader that may be dead, and says nothing for seconds.

Copies of a write cost every member a flush, and silence may only mean a slow disk. So a lane
with a write under way asks its member for the Raft term instead, which costs nothing, and
repeats the write when there has been an election.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ha.clock import now
from ha.etcd.errors import EtcdError, EtcdRefused, EtcdUnreachable
from ha.etcd.gateway import Gateway, Member

T = TypeVar("T")

_NEXT_MEMBER_S = 0.05
_REPEAT_S = 0.1
_EAGER_FOR_S = 4.0  # elections are over by then
_SLOW_REPEAT_S = 1.0
_IN_FLIGHT_PER_MEMBER = 5


class Hedge(Generic[T]):
    """One request. `members` are in order of preference."""

    def __init__(
        self,
        gateway: Gateway,
        members: Sequence[Member],
        send: Callable[[Member], Awaitable[T]],
        *,
        writes: bool,
    ) -> None:
        self.answered_by: Member | None = None
        self.copies_in_doubt = 0  # sent, and neither answered nor refused
        self._gateway = gateway
        self._members = members
        self._send = send
        self._writes = writes
        self._outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._harmless: set[asyncio.Task[None]] = set()  # copies that change no key
        self._errors: dict[Member, EtcdError] = {}
        self._failed = {member: asyncio.Event() for member in members}
        self._pending: dict[Member, tuple[int, float]] = {}  # the last copy's Raft term and time

    async def run(self, timeout: float) -> T:
        if self._gateway.unanswered_since is None:
            self._gateway.unanswered_since = now()
        self._start(self._open_lanes())
        try:
            await asyncio.wait([self._outcome], timeout=timeout)
        finally:
            answered = self._outcome.done()
            for task in self._tasks:
                if answered and task in self._harmless:
                    self._gateway.let_finish(task)
                else:
                    task.cancel()
        if self._outcome.done():
            self._gateway.unanswered_since = None
            return self._outcome.result()
        self._outcome.cancel()
        causes = "; ".join(f"{m.url}: {self._errors.get(m, 'silent')}" for m in self._members)
        raise EtcdError(f"no answer from etcd in {timeout:.3g} s ({causes})")

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._harmless.discard(task)
        if not task.cancelled() and (bug := task.exception()) and not self._outcome.done():
            self._outcome.set_exception(bug)

    async def _open_lanes(self) -> None:
        for member in self._members:
            self._start(self._lane(member))
            with suppress(TimeoutError):
                async with asyncio.timeout(_NEXT_MEMBER_S):
                    await self._failed[member].wait()

    async def _lane(self, member: Member) -> None:
        opened = now()
        copies: list[asyncio.Task[None]] = []
        probes: list[asyncio.Task[None]] = []
        while True:
            if copies and self._gateway.logging_in:
                pass  # the copies would only pile up, and then all open connections at once
            elif self._is_due(member):
                self._start_bounded(copies, self._send_copy(member))
            else:
                self._start_bounded(probes, self._probe(member, copies))
            # Each copy may cost a TLS handshake, so a long outage must not be met with a flood.
            silent_for = now() - min(opened, self._gateway.unanswered_since or opened)
            await asyncio.sleep(_REPEAT_S if silent_for < _EAGER_FOR_S else _SLOW_REPEAT_S)

    def _start_bounded(
        self, tasks: list[asyncio.Task[None]], work: Coroutine[None, None, None]
    ) -> None:
        tasks[:] = [task for task in tasks if not task.done()]
        if len(tasks) >= _IN_FLIGHT_PER_MEMBER:
            tasks.pop(1).cancel()  # never the oldest: a slow member will answer that one first
        tasks.append(self._start(work))
        if not self._writes:
            self._harmless.add(tasks[-1])

    def _is_due(self, member: Member) -> bool:
        if not self._writes or member not in self._pending:
            return True
        raft_term, sent = self._pending[member]
        return member.raft_term > raft_term or now() - sent > _SLOW_REPEAT_S

    async def _probe(self, member: Member, copies: list[asyncio.Task[None]]) -> None:
        with suppress(EtcdError):
            await self._gateway.call(member, "cluster/member/list", {})
            if self._is_due(member):
                self._start_bounded(copies, self._send_copy(member))

    async def _send_copy(self, member: Member) -> None:
        self._pending[member] = (member.raft_term, now())
        self.copies_in_doubt += 1
        try:
            answer = await self._send(member)
        except EtcdRefused as refusal:
            self.copies_in_doubt -= 1
            if self._is_first_answer(member):
                self._outcome.set_exception(refusal)
        except EtcdError as error:
            if isinstance(error, EtcdUnreachable):
                self.copies_in_doubt -= 1
            self._pending.pop(member, None)
            self._errors[member] = error
            self._failed[member].set()
        else:
            if self._is_first_answer(member):
                self._outcome.set_result(answer)

    def _is_first_answer(self, member: Member) -> bool:
        if self._outcome.done():
            return False
        self.answered_by = member
        return True
