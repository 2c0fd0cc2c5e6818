import pytest
from support.pictures import blocks_of, call, forward_pipeline, numbers_in

import pgworld
from pgworld.pictures import draw
from pgworld.pictures.blocks import Grid, Log, Table
from pgworld.trace import Trace

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
ALL = [0, 1, 2, 3]
GATHERED = [([rank], [10 * rank]) for rank in ALL]
FOR_EACH = [([2], [20 + rank]) for rank in ALL]

# The call, in which `x` is 10 * rank + [0, 1, 2, 3], then where rank 2's pieces are from and what they hold.
CASES = [
    ("dist.all_reduce(x[:2])", [([2], [20, 21])], [(ALL, [60, 64])]),
    ("dist.reduce(x[:1], 2, dist.ReduceOp.MAX)", [([2], [20])], [(ALL, [30])]),
    ("dist.reduce(x[:1], 0)", [([2], [20])], []),
    ("dist.broadcast(x[:1], 3)", [([], [20])], [([3], [30])]),
    ("dist.all_gather(list(torch.empty(4, 1)), x[:1])", [([2], [20])], GATHERED),
    ("dist.all_gather_into_tensor(torch.empty(4), x[:1])", [([2], [20])], GATHERED),
    ("dist.gather(x[:1], list(torch.empty(4, 1)) if rank == 2 else None, 2)", [([2], [20])], GATHERED),
    ("dist.scatter(torch.empty(1), list(x.split(1)) if rank == 2 else None, 2)", FOR_EACH, [([2], [22])]),
    ("dist.reduce_scatter_tensor(torch.empty(1), x)", FOR_EACH, [(ALL, [68])]),
    ("dist.reduce_scatter(torch.empty(1), list(x.split(1)))", FOR_EACH, [(ALL, [68])]),
    ("dist.all_to_all_single(torch.empty(4), x)", FOR_EACH, [([rank], [10 * rank + 2]) for rank in ALL]),
    (
        "dist.all_to_all_single(torch.empty(8 * (rank % 2)), x, [2 * (rank % 2)] * 4, [0, 2, 0, 2])",
        [([2], []), ([2], [20, 21]), ([2], []), ([2], [22, 23])],
        [([rank], []) for rank in ALL],
    ),
    ("dist.send(x, 2) if rank == 1 else rank == 2 and dist.recv(x)", [], [([1], [10, 11, 12, 13])]),
    ("dist.barrier()", [], []),
]


@pytest.mark.parametrize(("source", "before", "after"), CASES)
def test_one_collective(world, source, before, after):
    world.exec(f"x = counting(4) + 10 * rank; {source}")
    picture = draw(world.trace.last())
    cells = dict(blocks_of(picture, Grid)[0].rows)["rank 2"]
    for tiles, expected in ((cells[0], before), (cells[2], after)):
        assert [(list(t.ranks), [n for row in numbers_in(t) for n in row]) for t in tiles] == expected
    assert "rank 2" in picture.html


def test_choosing_a_collective(world):
    world.exec("dist.all_reduce(torch.ones(5000), group=mesh.get_group('dp')); dist.barrier()")
    trace = world.trace.last()
    assert trace.collective().title == "barrier"
    assert [record.rank for record in trace.collective("allreduce").data["records"]] in ([0, 2], [1, 3])
    assert "19.5 KiB" in trace.collective(0).text and "trace_data=True" in trace.collective(0).text
    for which, message in ((3, "the trace has 3"), ("gather", "it has all_reduce, barrier")):
        with pytest.raises(pgworld.UsageError, match=message):
            trace.collective(which)


def test_the_table_merges_ranks_then_source_lines(world):
    world.exec("dist.all_reduce(torch.ones(2, 3))", filename="step.py")
    number = str(world.trace[-1].sequence_number)
    assert blocks_of(world.trace.last().table(), Table)[0].rows == [
        ["ranks 0-3", "all_reduce(SUM)", "default", number, "float32[2, 3]", "24 B", "step.py:1"]
    ]
    world.exec("for _ in range(64):\n    dist.all_reduce(torch.ones(1))", filename="loop.py")
    trace = world.trace.last()
    assert blocks_of(trace.table(), Table)[0].rows == [
        ["ranks 0-3", "all_reduce", "default", "256", "1 KiB", "loop.py:2"]
    ]
    assert "loop.py:2" in repr(trace) and "loop.py:2" in trace._repr_html_()


@pytest.mark.parametrize("view", ["timeline", "table", "traffic"])
def test_an_empty_trace_says_so(view):
    assert " no " in draw(Trace([], 4), view).html


def test_the_timeline_has_a_lane_for_each_rank_and_an_arrow_for_each_send():
    records, worked = forward_pipeline(3, 2)
    picture = Trace(records, 3, worked=worked).timeline()
    (axes,) = picture.figure().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["rank 0", "rank 1", "rank 2"]
    (arrows,) = (drawn for drawn in axes.collections if hasattr(drawn, "V"))
    starts = sorted((x, round(y)) for x, y in zip(arrows.X, arrows.Y))
    assert starts == [(1, 0), (2, 0), (2, 1), (3, 1)] and all(arrows.V > 0)
    lanes = [row[1] for row in blocks_of(picture, Table)[0].rows]
    assert lanes == ["#" * 32 + "." * 32, "." * 16 + "#" * 32 + "." * 16, "." * 32 + "#" * 32]
    assert picture.data["idle"] == dict.fromkeys(range(3), 0.5)


def test_timelines_side_by_side():
    traces = {}
    for batches in (1, 9):
        records, worked = forward_pipeline(2, batches)
        traces[batches] = Trace(records, 2, worked=worked)
    picture = draw({**traces, "none": Trace([], 2)})
    assert [axes.get_title("left") for axes in picture.figure().axes] == ["1", "9", "none"]
    assert [picture.data["idle"][name][0] for name in "19"] == pytest.approx([0.5, 0.1])


def test_the_traffic_matrix():
    sends = [
        call(0, "send", 0, 1024, peer=2),
        call(0, "send", 0, 2048, peer=2),
        call(1, "send", 0, 1024, peer=0),
    ]
    picture = Trace([*sends, call(2, "recv", 0, peer=0)], 3).traffic()
    assert picture.figure().axes[0].images[0].get_array().filled(0).tolist() == [
        [0, 0, 3],
        [1, 0, 0],
        [0, 0, 0],
    ]
    assert blocks_of(picture, Table)[0].rows[0] == ["0", ".", ".", "3 KiB"]


def logs_of(world, body):
    world.exec("x = distribute_tensor(counting(4, 4), mesh, [Replicate(), Shard(0)])")
    world.exec(f"from torch.utils._debug_mode import DebugMode\nwith DebugMode() as log:\n    {body}")
    return draw(world["log"])


@pytest.mark.torch_facing
def test_hidden_redistributions_are_marked_and_group_names_are_no_difference(world):
    picture = logs_of(world, "(x @ x).full_tensor(); dist.all_reduce(torch.ones(1))")
    (log,) = blocks_of(picture, Log)
    marked = "\n".join(line for mark, line in log.entries if mark)
    assert "redistribute_input" in marked and "all_gather" in marked and "aten::mm" not in marked
    assert picture.data["first_difference"] is None and "same on ranks 0-3" in picture.text


@pytest.mark.parametrize(
    ("last", "others"), [("y.sin() if rank == 2 else y.cos()", "cos"), ("rank == 2 and y.sin()", "ended")]
)
def test_the_first_difference_is_shown_however_late(world, last, others):
    picture = logs_of(world, f"y = torch.ones(1); [y.neg() for _ in range(500)]; {last}")
    assert picture.data["first_difference"] == 502
    rows = dict(blocks_of(picture, Table)[0].rows)
    assert "aten::sin" in rows["rank 2"] and others in rows["ranks 0-1,3"]
    assert [line for mark, line in blocks_of(picture, Log)[1].entries if mark and "aten::sin" in line]
