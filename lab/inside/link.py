"""A client's connection to one node, which comes back by itself."""

import json
from contextlib import suppress
from typing import Any

import psycopg

from lab.inside.common import settings

_PATIENCE: dict[str, Any] = {
    "connect_timeout": 2,
    "keepalives_idle": 1,
    "keepalives_interval": 1,
    "tcp_user_timeout": 4000,
}


class Link:
    def __init__(self, host: str, **libpq: str | int) -> None:
        self.warned = False  # the last commit's wait for a standby was cancelled
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = None
        login = {"host": host, "user": "postgres", "password": settings()["password"]}
        self._conninfo = psycopg.conninfo.make_conninfo("", **(login | _PATIENCE | libpq))

    def open(self) -> bool:
        if self._connection is None or self._connection.closed:
            self._connection = None
            with suppress(psycopg.Error):
                self._connection = psycopg.connect(self._conninfo, autocommit=True)
                self._connection.add_notice_handler(self._notice)
        return self._connection is not None

    def _notice(self, notice: psycopg.errors.Diagnostic) -> None:
        self.warned |= "wait for synchronous replication" in (notice.message_primary or "")

    def ask(self, sql: bytes, *arguments: object) -> Any:
        """The one JSON value that the statement returns.

        None if it failed, in which case it may have committed all the same. libpq is called
        directly: at hundreds of statements a second, cursors would load the cluster's cores.
        """
        self.warned = False
        if self._connection is None:
            return None
        values = [str(argument).encode() for argument in arguments]
        try:
            result = self._connection.pgconn.exec_params(sql, values)
        except psycopg.Error:
            return None
        if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
            return None
        return json.loads(result.get_value(0, 0) or b"null")

    def tell(self, script: str) -> bool:
        """Runs statements that return nothing. False if one failed, as with `ask`'s None."""
        self.warned = False
        if self._connection is None:
            return False
        with suppress(psycopg.Error):
            result = self._connection.pgconn.exec_(script.encode())
            if result.status == psycopg.pq.ExecStatus.COMMAND_OK:
                return True
        self._connection.close()  # it may be inside a failed transaction
        return False
