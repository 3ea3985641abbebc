"""The arithmetic of `ha.core.archive`. Segments have 10 bytes here."""

from random import Random

import pytest

from ha.core.archive import inherited, progress, wal_to_keep
from ha.core.cluster import Archived, Fork
from ha.core.local import Archiver
from ha.core.wal_files import WalFiles, history_of


def archiver(timeline, *forks, position=0):
    return Archiver(timeline, tuple(Fork(*fork, "") for fork in forks), 10, position, True)


@pytest.mark.parametrize(
    ("new", "before", "files"),
    [
        (archiver(2, (1, 55)), Archived(1, 0, 20), [(1, 20, 50)]),
        (archiver(2, (1, 55)), Archived(1, 0, 50), []),
        (archiver(2, (1, 55)), Archived(1, 0, 90), []),
        (archiver(2, (1, 55)), Archived(2, 55, 70), []),
        (archiver(2, (1, 55)), None, []),
        (
            archiver(3, (1, 55), (2, 80)),
            Archived(1, 0, 40),
            [(1, 40, 50), history_of(2), (2, 50, 80)],
        ),
        (archiver(3, (1, 55), (2, 58)), Archived(2, 55, 50, True), [history_of(2)]),
        (archiver(4, (1, 55)), Archived(1, 0, 50), [history_of(2), history_of(3)]),
        (archiver(4, (1, 55)), None, [history_of(2), history_of(3)]),
        (archiver(3, (1, 75)), Archived(2, 55, 90), [(1, 50, 70)]),
    ],
    ids=[
        "a backlog",
        "none",
        "it archived its fork",
        "the same leader",
        "no account",
        "a leader that published nothing",
        "a timeline shorter than a segment",
        "skipped numbers",
        "skipped numbers and no account",
        "a timeline that was given up",
    ],
)
def test_what_a_leader_inherits(new, before, files):
    assert inherited(new, before) == WalFiles.of(files)
    assert not inherited(new, progress(new, before))


def test_the_position_goes_back_from_a_fork_that_was_archived():
    assert progress(archiver(2, (1, 55)), Archived(1, 0, 90, since=10)) == Archived(
        2, 55, 50, True, 10
    )


def test_a_standby_keeps_its_backlog_with_room_to_grow_up_to_the_limit():
    for behind in range(5000):
        kept = wal_to_keep(behind, 0, 100, 4000)
        assert 100 <= kept <= 4000 and kept >= min(behind + 50, 4000)
    assert wal_to_keep(50, 0, 100, 4000) == wal_to_keep(9000, 0, 100, 0) == 100
    assert wal_to_keep(9000, 9000, 100, 0) > 9100  # what no other node may have


def test_ranges_behave_as_sets():
    dice = Random(1)

    def draw():
        starts = [(dice.randint(1, 2), dice.randint(0, 20)) for _ in range(dice.randint(0, 4))]
        return WalFiles.of((timeline, at, at + dice.randint(0, 6)) for timeline, at in starts)

    def members(files):
        return {(t, at) for t in (1, 2) for at in range(30) if (t, at, at + 1) in files}

    for _ in range(300):
        one, other = draw(), draw()
        assert members(one | other) == members(one) | members(other)
        assert members(one - other) == members(one) - members(other)
        assert members(one & other) == members(one) & members(other)
