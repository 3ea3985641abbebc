from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.history import History, HistoryError, Recorder

HEADER = '{"kind":"run","t":1,"format":1,"experiment":"x"}\n'


def load(tmp_path, content):
    (tmp_path / "history.jsonl").write_text(content)
    return History.load(tmp_path)


def mark(t):
    return {"kind": "mark", "t": t, "name": "m"}


def test_events_come_back_in_order_of_time_whatever_else_the_file_holds(tmp_path):
    history = load(
        tmp_path,
        HEADER
        + '{"kind":"mark","t":3,"name":"b","novel":1}\r\n\n'
        + '{"kind":"novel","t":9}\n{"kind":"mark","t":2,"name":"a"}',
    )
    assert history.header["experiment"] == "x"
    assert [event["name"] for event in history.of("mark")] == ["a", "b"]
    assert history.of("write") == []


def test_a_torn_last_line_is_dropped(tmp_path):
    assert load(tmp_path, HEADER + '{"kind":"mark","t":2,"na').of("mark") == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a history"),
        ('{"kind":"run","format":2}\nanything\n', "format 2 and this lab reads format 1; upgrade"),
        (HEADER + '{"kind":"ma\n' + HEADER, "line 2: not JSON"),
        (HEADER + "[1]\n", "line 2: an event must be an object"),
        (HEADER + '{"kind":"mark","t":"soon"}\n', "line 2: the mark event has no time"),
        (HEADER + '{"kind":"final","t":2,"node":"a","ids":[3]}\n', "line 2: .* 'ids' has the wr"),
        (HEADER + '{"kind":"write","t":2,"id":1}\n', "line 2: the write event lacks end, outcome"),
    ],
)
def test_a_file_that_cannot_be_judged_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(HistoryError, match=message):
        load(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(HistoryError, match=r"history\.jsonl: No such file"):
        History.load(tmp_path)


def test_events_from_many_threads_are_on_disk_before_close(tmp_path):
    recorder = Recorder(tmp_path / "run" / "history.jsonl")
    recorder.record({"kind": "run", "t": 0, "format": 1, "experiment": "x"})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(recorder.record, map(mark, range(500))))
    expected = [mark(t) for t in range(500)]
    assert History.load(tmp_path / "run").of("mark") == expected
    assert recorder.history().of("mark") == expected
    recorder.close()


def test_a_subscriber_sees_past_and_future_events_until_it_leaves(tmp_path):
    recorder, seen = Recorder(tmp_path / "history.jsonl"), []
    recorder.record(mark(1))
    unsubscribe = recorder.subscribe(seen.append)
    recorder.record(mark(2))
    unsubscribe()
    recorder.record(mark(3))
    recorder.close()
    recorder.record(mark(4))
    assert seen == [mark(1), mark(2)]
    assert len(recorder.history().of("mark")) == 3


def test_a_recorder_neither_overwrites_a_history_nor_writes_an_unreadable_one(tmp_path):
    recorder = Recorder(tmp_path / "history.jsonl")
    with pytest.raises(HistoryError, match="lacks name"):
        recorder.record({"kind": "mark", "t": 1})
    recorder.close()
    with pytest.raises(HistoryError, match="File exists"):
        Recorder(tmp_path / "history.jsonl")
