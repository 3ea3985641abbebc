import random
from contextlib import suppress

import pytest

from ha.postgres.lsn import (
    Span,
    Switch,
    format_lsn,
    lineage,
    parse_history,
    parse_lsn,
    segment_name,
    shared_past,
)
from ha.postgres.programs import PostgresError


def test_positions_and_segment_names():
    assert parse_lsn("1A/02000028") == parse_lsn("1a/2000028") == 0x1A_0200_0028
    assert format_lsn(0x1A_0200_0028) == "1A/2000028"
    assert segment_name(3, 0x1A_0200_0028, 16 << 20) == "000000030000001A00000002"
    assert segment_name(3, 0x1A_0200_0028, 1 << 20) == "000000030000001A00000020"
    for bad in ("", "1", "-1/0", "0/100000000"):
        with pytest.raises(PostgresError):
            parse_lsn(bad)


def test_history_with_comments_blank_lines_and_a_skipped_number():
    history = parse_history("# note\n1\t0/100\tno recovery target specified\n\n3\t0/200\r\n")
    assert history == [Switch(1, 0x100, "no recovery target specified"), Switch(3, 0x200, "")]
    assert lineage(history, 4, 0x300) == [
        Span(1, 0, 0x100),
        Span(3, 0x100, 0x200),
        Span(4, 0x200, 0x300),
    ]


def test_a_damaged_history_is_refused_and_never_crashes():
    chance = random.Random(1)
    with pytest.raises(PostgresError, match="timeline history"):
        parse_history("one 0/1")
    for _ in range(2000):
        text = "".join(chance.choices("01F/\t\n #²-", k=chance.randrange(14)))
        with suppress(PostgresError):
            assert len(parse_history(text)) <= text.count("/")


def test_one_timeline_number_begun_at_two_positions_is_two_timelines():
    ours = [Span(1, 0, 100), Span(2, 100, 300)]
    assert shared_past(ours, [Span(1, 0, 90), Span(2, 90, 400)]) == [Span(1, 0, 90)]
    assert shared_past(ours, [Span(1, 0, 100), Span(2, 100, 400), Span(3, 400, 500)]) == ours
