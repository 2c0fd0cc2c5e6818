import gc
import json
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import pgworld


def communicate():
    rank = dist.get_rank()
    pair = dist.new_group([0, 1], group_desc="pair")
    dist.all_reduce(torch.ones(2, 3))
    dist.all_gather([torch.empty(5) for _ in range(4)], torch.ones(5))
    if rank < 2:
        dist.broadcast(torch.ones(1, dtype=torch.int64), 1, group=pair)
    elif rank == 2:
        dist.send(torch.ones(7), 3)
    else:
        dist.recv(torch.empty(7), 2)


@pytest.fixture(scope="module")
def trace():
    with pgworld.World(4) as world:
        world.run(dist.barrier)
        world.run(communicate)
    return world.trace


def test_dataframe_has_a_row_for_each_record(trace):
    frame = trace.last().to_dataframe()
    columns = ["op", "group", "sequence_number", "shape", "bytes"]
    assert len(frame) == 12
    assert frame[frame["rank"] == 1][columns].values.tolist() == [
        ["all_reduce", "default", 2, (2, 3), 24],
        ["all_gather", "default", 3, (5,), 80],
        ["broadcast", "pair", 1, (1,), 8],
    ]
    assert frame["source"][0] == f"test_records.py:{communicate.__code__.co_firstlineno + 3}"
    assert list(trace[:0].to_dataframe().columns) == list(frame.columns)


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"op": "All-Reduce"}, 4),
        ({"op": "allgather", "rank": "0-2"}, 3),
        ({"op": "isend"}, 1),
        ({"op": "reduce"}, 0),
        ({"group": "pair"}, 2),
        ({"run": 1, "rank": [0, 3]}, 2),
    ],
)
def test_where(trace, choice, count):
    assert len(trace.where(**choice)) == count


def test_where_refuses_a_rank_that_is_not_there(trace):
    with pytest.raises(pgworld.UsageError, match="no rank 4"):
        trace.where(rank=4)


def test_where_refuses_a_misspelt_operation_rather_than_finding_nothing(trace):
    with pytest.raises(pgworld.UsageError, match="Did you mean 'all_reduce'"):
        trace.where(op="all_reduse")


def test_slices_and_pickles_are_traces(trace):
    assert trace[-3:].records == trace.records[-3:]
    assert pickle.loads(pickle.dumps(trace)).records == trace.records


def test_dropped_records_are_counted_where_they_were():
    with pgworld.World(2, trace_limit=6) as world:
        with pgworld.tracing(world) as long:
            world.run(lambda: [dist.barrier() for _ in range(5)])
        assert (len(long), long.dropped, world.trace.last().dropped) == (6, 4, 4)
        with pgworld.tracing(world) as short:
            world.run(dist.barrier)
    assert (len(short), short.dropped, world.trace.last().dropped, world.trace.dropped) == (2, 0, 0, 6)
    for picture in (long.table(), long.timeline(), long.traffic(), long.estimate(latency=1, bandwidth=1)):
        assert "4 older records were dropped" in str(picture)


def test_a_trace_holds_no_tensors():
    def reduce():
        with pgworld.tracing() as trace:
            dist.all_reduce(tensor := torch.ones(2))
        return trace, weakref.ref(tensor)

    with pgworld.World(2) as world:
        results = world.run(reduce)
        gc.collect()
        assert [tensor() for _, tensor in results] == [None, None]
        assert [(record.before, record.after) for record in world.trace] == [(None, None)] * 2


def test_a_block_in_a_plain_cell_holds_its_runs_even_if_one_fails():
    with pgworld.World(2) as world:
        world.run(dist.barrier)
        with pytest.raises(ZeroDivisionError), pgworld.tracing(world) as trace:
            world.run(dist.all_reduce, torch.ones(1))
            world.run(lambda: (dist.broadcast(torch.ones(1), 0), 1 / 0))
        world.run(dist.barrier)
    assert [record.op for record in trace] == ["all_reduce"] * 2 + ["broadcast"] * 2


def test_blocks_in_a_rank_nest_and_merge():
    def marked():
        dist.barrier()
        with pgworld.tracing() as outer:
            dist.all_reduce(torch.ones(1))
            with pgworld.tracing() as inner:
                dist.broadcast(torch.ones(1), 0)
        dist.barrier()
        return outer, inner

    outer, inner = zip(*pgworld.run(marked, world_size=3))
    assert [(record.rank, record.op) for record in outer[2]] == [(2, "all_reduce"), (2, "broadcast")]
    assert sorted((r.rank, r.op) for r in pgworld.Trace.merge(inner)) == [(r, "broadcast") for r in range(3)]
    for own in outer:
        assert 0 <= own[0].busy_before <= own[1].busy_before <= own.worked[1, own[0].rank]


def test_tracing_outside_a_rank_needs_a_world():
    with pytest.raises(pgworld.UsageError, match=r"tracing\(world\)"):
        pgworld.tracing()


def test_chrome_format(trace, tmp_path):
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [event for event in events if event.get("cat") == "call"]
    assert [(e["pid"], e["name"], e["args"]["bytes"]) for e in calls] == [
        (r.rank, r.op, r.bytes) for r in trace
    ]
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == [
        f"rank {r}" for r in range(4)
    ]
    start, end = (event for event in events if event["ph"] in "sf")
    assert (start["pid"], end["pid"], start["id"]) == (2, 3, end["id"]) and start["ts"] <= end["ts"]
    for rank in range(4):
        slices = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X" and e["pid"] == rank)
        assert all(before[1] <= after[0] + 1e-6 for before, after in zip(slices, slices[1:]))  # noqa: RUF007


def test_save_does_not_write_json_under_an_images_name(trace, tmp_path):
    with pytest.raises(pgworld.UsageError, match="timeline"):
        trace.save(tmp_path / "trace.PNG")


def test_without_the_notebook_extra(trace, tmp_path):
    (tmp_path / "trace.pickle").write_bytes(pickle.dumps(trace))
    program = """
import pickle, sys
sys.modules.update(dict.fromkeys(["matplotlib", "jinja2", "pandas", "IPython"]))
import pgworld
trace = pickle.load(open("trace.pickle", "rb"))
trace.save("trace.json")
for view in ("timeline", "table", "traffic", "collective"):
    pgworld.show(trace, view)
for needs_more in (trace.to_dataframe, lambda: trace.timeline().png, lambda: trace.table().html):
    try:
        needs_more()
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("Timeline", "Traffic", "all_reduce(SUM)"))
    for package in ("pandas", "matplotlib", "jinja2"):
        assert f"needs {package}. Install it with: pip install 'pgworld[notebook]'" in done.stdout
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
