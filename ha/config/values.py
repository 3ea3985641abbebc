"""Readers for single values: as meant in a node's files, and as Patroni has them in etcd."""

import ipaddress
import math
import re
import shlex
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ha.config import spelling
from ha.config.model import Address
from ha.config.reader import Field, Invalid, Severity, suggestion
from ha.config.spelling import Units

T = TypeVar("T")

INT_MAX = 2**31 - 1
SECONDS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86400}
MEGABYTES = {"B": 2**-20, "kB": 2**-10, "MB": 1, "GB": 2**10, "TB": 2**20}
BYTES = {unit: size * 2**20 for unit, size in MEGABYTES.items()}

_BOOLEANS = dict.fromkeys(("on", "true", "yes", "1"), True)
_BOOLEANS |= dict.fromkeys(("off", "false", "no", "0"), False)
_NUMBER = re.compile(r"([-+]?(?:0x[0-9a-fA-F]+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))\s*(\w*)")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>.*?))(?::(?P<port>[0-9]{1,5}))?")

_LONGEST_COMMAND = 8192
_MOST_WORDS = 1000


def text(field: Field) -> str:
    """A scalar as it was typed, whatever YAML would make of it."""
    if isinstance(field.value, dict | list):
        raise Invalid("expected text; quote a value that has brackets or a colon and a space")
    if re.search("[\0\ud800-\udfff]", field.node.text):
        raise Invalid("must be UTF-8 text without a NUL character")
    if isinstance(field.value, int | float) and str(field.value) != _typed_number(field):
        field.correct(_typed_number(field))  # or 0123 would reach /config as 83
    return field.node.text


def line(field: Field) -> str:
    typed = text(field)
    if "\n" in typed or "\r" in typed:
        raise Invalid("must not contain a line break")
    return typed


def identifier(field: Field) -> str:
    """A name or password, which must equal the one that a running cluster already has."""
    typed = line(field)
    if field.value is not None and str(field.value) != typed:
        field.say("taken as typed, but Patroni would read it as a number or boolean; quote it")
    return typed


def boolean(field: Field) -> bool:
    value = _BOOLEANS.get(str(field.value).lower())
    if value is None:
        raise Invalid("expected true or false")
    return value


def truthy(field: Field) -> bool:
    """A switch that Patroni does not parse, so that for it any text at all is true."""
    if isinstance(field.value, dict | list):
        raise Invalid("expected true or false")
    if not isinstance(field.value, str):
        return bool(field.value)
    meant = spelling.switch(field.value)
    if meant:
        return True
    field.correct(meant)
    if not field.report.as_meant:
        cause = 'counts as true, as in Patroni, like any text (even "false")'
        advice = "true or false" if meant is None else "false"
        field.say(f"{cause}; write {advice} without quotes", Severity.MISREAD)
        return True
    if meant is None:
        raise Invalid("expected true or false")
    field.say_unlike_patroni("false", "takes any text for true")
    return False


def number(field: Field, units: Units | None = None, counts: Units | None = None) -> float:
    """`units` are those that Patroni takes here. `counts` is for a key where it takes none."""
    meant = spelling.amount(_typed_number(field), units or counts or {})
    try:
        patronis = _patronis_number(field, units or {})
    except Invalid as invalid:
        if meant is None:
            raise
        meant = meant if units else math.ceil(meant)  # 0 often means "off"
        field.correct(meant)
        if not field.report.as_meant:
            raise Invalid(f"{invalid}; write {meant}") from None
        field.say_unlike_patroni(str(meant), "cannot read this unit here")
        return meant
    if meant is None or not spelling.has_leading_zero(_typed_number(field)):
        return patronis
    field.correct(meant)
    if math.isclose(meant, patronis, abs_tol=1e-6):
        return patronis
    if not field.report.as_meant:
        field.say(f"the leading zero makes it octal: {patronis:g}; write {meant}", Severity.MISREAD)
        return patronis
    field.say_unlike_patroni(str(meant), f"takes the leading zero for octal: {patronis:g}")
    return meant


def _typed_number(field: Field) -> str:
    """Without the underscores that YAML allows in one."""
    typed = field.node.text.strip()
    return typed if isinstance(field.value, str) else typed.replace("_", "")


def _patronis_number(field: Field, units: Units) -> float:
    """A number as PostgreSQL reads one: 010 is octal and 0x10 hexadecimal."""
    typed = "" if isinstance(field.value, dict | list) else str(field.value).strip()
    match = _NUMBER.fullmatch(typed) if len(typed) < 64 else None
    if not match or (match[2] and match[2] not in units):
        unit = f"with or without a unit ({', '.join(units)})" if units else "without a unit"
        raise Invalid(f"expected a number, {unit}")
    digits, scale = match[1], units.get(match[2], 1)
    base = 16 if "x" in digits else 8 if re.fullmatch("[-+]?0[0-7]+", digits) else None
    value = (int(digits, base) if base else float(digits)) * scale
    if not math.isfinite(value):
        raise Invalid("is too large")
    return value


def integer(
    low: int = -INT_MAX,
    high: int = INT_MAX,
    units: Units | None = None,
    counts: Units | None = None,
) -> Callable[[Field], int]:
    def read(field: Field) -> int:
        value = round(number(field, units, counts))
        if not low <= value <= high:
            raise Invalid(f"must be at least {low}" if value < low else f"must be at most {high}")
        return value

    return read


def choice(*options: str) -> Callable[[Field], str]:
    def read(field: Field) -> str:
        typed = text(field)
        for option in options:
            if option.lower() == typed.lower():
                return option
        raise Invalid(f"expected one of {', '.join(options)}{suggestion(typed, options)}")

    return read


def path(field: Field) -> Path:
    typed = line(field)
    if typed.startswith(("~", "$")):
        field.say("~ and $ are not expanded, as in Patroni; write the full path", Severity.MISREAD)
    return Path(typed).absolute()


def command(field: Field) -> tuple[str, ...]:
    """Words, split as a shell would but run without one."""
    if len(text(field)) > _LONGEST_COMMAND:  # splitting takes time that grows with the square
        raise Invalid(f"is longer than {_LONGEST_COMMAND} characters")
    try:
        arguments = tuple(shlex.split(text(field)))
    except ValueError as error:
        raise Invalid(f"cannot be split into words: {str(error).lower()}") from None
    if not arguments:
        raise Invalid("expected a command")
    if {"|", "||", "&&", ";", ">", ">>"} & set(arguments):
        field.say("runs without a shell, so | && ; > are plain arguments; use sh -c '...'")
    return arguments


def lines(field: Field) -> tuple[str, ...]:
    """Rules of pg_hba.conf or pg_ident.conf. One bad rule spoils them all: order matters."""
    return tuple(text(item).rstrip() for item in field.items() if not item.is_empty)


def words(field: Field) -> tuple[str, ...]:
    """A list, or one text with commas."""
    items = field.items() if isinstance(field.value, list) else [field]
    parts = (part.strip() for item in items if not item.is_empty for part in text(item).split(","))
    found = tuple(islice(filter(None, parts), _MOST_WORDS + 1))
    if len(found) > _MOST_WORDS:
        raise Invalid(f"has more than {_MOST_WORDS} entries")
    return found


def mapping_of(reader: Callable[[Field], T]) -> Callable[[Field], dict[str, T]]:
    return lambda field: field.section(dict.fromkeys(field.entries(), reader))


def is_host(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(re.fullmatch(r"\w[\w.-]*", host)) and not re.fullmatch(r"[\d.]+", host)
    return True


def is_wildcard(host: str) -> bool:
    return host in ("*", "0.0.0.0", "::")


def parse_address(typed: str, default_port: int | None) -> Address:
    match = _HOST_AND_PORT.fullmatch(typed.strip())
    # ":8008" listens everywhere.
    host = (match["v6"] or match["host"] or "*") if match else ""
    if not match or not (host == "*" or is_host(host)):
        raise Invalid("expected host:port, with an IPv6 address in brackets")
    port = int(match["port"] or default_port or 0)
    if not 0 < port < 65536:
        raise Invalid("expected host:port, with a port from 1 to 65535")
    return Address(host, port)


def reachable_address(default_port: int | None) -> Callable[[Field], Address]:
    def read(field: Field) -> Address:
        address = parse_address(line(field), default_port)
        if is_wildcard(address.host):
            raise Invalid("must be an address that other nodes can reach, not a wildcard")
        return address

    return read


def advertised(section: Field, listen: Address) -> Address:
    """The address to publish for a section whose `connect_address` may be left out."""
    if section["connect_address"].is_empty and is_wildcard(listen.host):
        section["connect_address"].reject("is required when listen is a wildcard")
    return listen
