"""Reads requests within limits, and makes replies."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import orjson
from aiohttp import web

from ha.config.tree import check_json
from ha.rest.wire import MAX_BODY

BODY_TIMEOUT_S = 3.0
# Every agent must be able to read a configuration between two heartbeats.
MAX_VALUES = 4000
MAX_TEXT = 8192


class Refusal(Exception):
    """Becomes the reply."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def json_reply(document: object, status: int = 200) -> web.Response:
    """Spaced as Patroni's is, for scripts that search the text."""
    body = json.dumps(document, default=str).encode()
    return web.Response(status=status, body=body, content_type="application/json")


def text_reply(status: int, text: str) -> web.Response:
    body = text.encode(errors="replace")
    return web.Response(status=status, body=body, content_type="text/plain", charset="utf-8")


@contextmanager
def checking_request() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refusal(400, f"Bad request: {error}") from None


async def read_object(
    request: web.BaseRequest, *, required: bool = True, limit: int = MAX_BODY
) -> dict[str, Any]:
    length = request.content_length
    if not required and not request.body_exists:
        return {}
    if length is None:
        raise Refusal(411, "The request needs a JSON body with a Content-Length")
    if length > limit:
        raise Refusal(413, f"The body is larger than {limit} bytes")
    if request.content.is_eof():
        body = request.content.read_nowait()
    else:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                body = await request.content.read()
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive in {BODY_TIMEOUT_S:g} s") from None
    with checking_request():
        document = orjson.loads(body.decode("utf-8-sig"))
        if not isinstance(document, dict) or (required and not document):
            raise ValueError("expected a JSON object with at least one field")
        _check_size(document)
        check_json(document)
    return document


def _check_size(document: object) -> None:
    values = [document]
    for value in values:
        if isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list):
            values += value
        elif isinstance(value, str) and len(value) > MAX_TEXT:
            raise Refusal(413, f"The body has a text of more than {MAX_TEXT} characters")
        if len(values) > MAX_VALUES:
            raise Refusal(413, f"The body has more than {MAX_VALUES} keys and values")


def future_time(text: object, action: str) -> datetime:
    try:
        moment = datetime.fromisoformat(str(text).strip())
        if moment.tzinfo is None:
            raise Refusal(400, f"The time of a scheduled {action} needs a time zone")
        if moment.astimezone(UTC) < datetime.now(UTC):
            raise Refusal(422, f"Cannot schedule {action} in the past")
    except (ValueError, OverflowError):
        raise Refusal(422, "Write the time in ISO 8601, as in 2030-01-31T02:00+01:00") from None
    return moment
