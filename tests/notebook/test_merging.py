"""The rules of merging, under a clock that the test holds."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pgworld.notebook.lines import Lines
from pgworld.notebook.merging import Merger


def say(merger, now, text, *ranks):
    for rank in ranks:
        merger.add(rank, text, text, now)


def test_a_line_waits_only_until_all_have_said_it():
    merger = Merger(2)
    say(merger, 0, "a", 0)
    assert list(merger.release(0.1)) == []
    say(merger, 0.2, "a", 1)
    assert list(merger.release(0.2)) == [([0, 1], "a")]


def test_a_line_of_one_rank_is_not_held_for_long():
    merger = Merger(2)
    say(merger, 0, "a", 0)
    assert list(merger.release(0.5)) == [([0], "a")]


def test_slow_ranks_repeat_a_line_once_between_them():
    merger, shown = Merger(8), []
    for rank in range(8):
        say(merger, rank, "a", rank)
        shown += merger.release(rank + 0.9)
    assert shown == [([0], "a"), ([1, 2, 3, 4, 5, 6, 7], "a")]


def test_common_lines_merge_around_different_ones():
    merger = Merger(2)
    for rank in (0, 1):
        for text in ("x", f"own {rank}", "x", f"last {rank}"):
            say(merger, 0, text, rank)
    assert [text for _, text in merger.release()] == ["x", "own 0", "own 1", "x", "last 0", "last 1"]


@settings(deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from("abc"), st.sampled_from([0, 0, 0.3, 4])), max_size=40
    )
)
def test_every_rank_keeps_all_its_lines_in_order(events):
    merger, shown, now = Merger(3), [], 0
    for rank, text, pause in events:
        say(merger, now, text, rank)
        shown += merger.release(now := now + pause) if pause else []
    shown += merger.release()
    for rank in range(3):
        said = [text for speaker, text, _ in events if speaker == rank]
        assert [text for ranks, text in shown if rank in ranks] == said


def test_line_ends_and_redrawing():
    lines = Lines()
    assert lines.write("one\r\ntw", 0) == []
    assert lines.write("o\n", 0) == [["one", "two"]]
    assert lines.write("10%\r", 0) == lines.write("100%  \r", 0) == []
    assert lines.unfinished(0) == ["100%"]
    assert lines.write("\n", 1) == lines.take_settled(1) == []
    assert lines.take_settled(2) == [["100%"]]


def test_a_line_without_an_end_shows_as_progress_in_time():
    lines = Lines()
    lines.write("loading...", 0)
    assert (lines.unfinished(1), lines.unfinished(5)) == ([], ["loading..."])
    assert lines.write(" done\n", 6) == [["loading... done"]]
