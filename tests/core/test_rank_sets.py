import pytest

from pgworld import UsageError
from pgworld.rank_sets import format_ranks, read_ranks


@pytest.mark.parametrize(
    "text", ["0,1,2", "0 1 2", "[0, 1, 2]", "(2,1,0,)", "0-2", "0 - 2", "0..2", ":3", "0:-1", " 0-1,2 "]
)
def test_spellings_of_a_list(text):
    assert read_ranks(text, 4) == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "ranks"), [("ALL", [0, 1, 2, 3]), ("::2", [0, 2]), ("-1", [3]), ("[1::2]", [1, 3])]
)
def test_slices(text, ranks):
    assert read_ranks(text, 4) == ranks


@pytest.mark.parametrize(
    ("text", "message"),
    [("4", "no rank 4"), ("0-9999999999", "no rank"), ("one", "cannot read"), ("2:1", "no rank was chosen")],
)
def test_refusals(text, message):
    with pytest.raises(UsageError, match=message):
        read_ranks(text, 4)


def test_formatting_stays_short():
    assert format_ranks([3]) == "rank 3"
    assert format_ranks([5, 0, 1, 2]) == "ranks 0-2,5"
    assert format_ranks(range(0, 256, 2)) == "ranks 0,2,...,254"
    assert format_ranks(n * n for n in range(2, 40)) == "ranks 4,9,16,25,...,1521 (38 in all)"
