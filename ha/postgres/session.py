"""One lasting superuser session on the local server."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import psycopg

from ha.config.model import PostgresConfig
from ha.postgres.conninfo import Connection, local_conninfo
from ha.postgres.programs import PostgresError

Rows = list[tuple[Any, ...]]


class Session:
    """Keeps its connection through a timeout: on a full server it might not get another."""

    def __init__(self, config: Callable[[], PostgresConfig]) -> None:
        self._config = config
        self._connection: Connection | None = None
        self._last: asyncio.Task[Rows] | None = None

    async def query(self, sql: str, arguments: Sequence[object] = (), *, timeout: float) -> Rows:
        try:
            async with asyncio.timeout(timeout):
                while self._last and not self._last.done():
                    await asyncio.wait([self._last])
                running = self._last = asyncio.create_task(self._run(sql, arguments))
                running.add_done_callback(lambda task: task.cancelled() or task.exception())
                await asyncio.wait([running])
        except TimeoutError:
            raise PostgresError(f"PostgreSQL did not answer within {timeout:g} s") from None
        return running.result()

    async def value(self, sql: str, arguments: Sequence[object] = (), *, timeout: float) -> Any:
        return (await self.query(sql, arguments, timeout=timeout))[0][0]

    async def _run(self, sql: str, arguments: Sequence[object]) -> Rows:
        try:
            if self._connection is None or self._connection.closed:
                conninfo = await asyncio.to_thread(local_conninfo, self._config())
                self._connection = await Connection.connect(
                    conninfo, autocommit=True, prepare_threshold=1
                )
            cursor = await self._connection.execute(sql.encode(), arguments or None)
            return await cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            raise PostgresError(" ".join(str(error).split())) from error

    async def close(self) -> None:
        """Call once the server is gone, which has ended any query."""
        if self._connection and (self._last is None or self._last.done()):
            await self._connection.close()
