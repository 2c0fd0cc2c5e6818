import dataclasses
import random
import re
import sys

import pytest
import torch
from support.pictures import PRELUDE, Markup, call, whole_of

import pgworld
from pgworld.pictures import draw
from pgworld.trace import Trace

HOSTILE = "<script>alert('$x^$')</script>\"&"


def test_a_terminal_gets_text_once(world, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", None)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    picture = pgworld.show(world["mesh"], title="Our mesh")
    assert capsys.readouterr().out == picture.text + "\n" and picture.text.startswith("Our mesh")
    assert [repr(picture), repr(picture)] == ["", picture.text]


def test_in_a_kernel():
    from support.kernel import Kernel  # Runs on other torch releases collect this file without Jupyter.

    with Kernel() as kernel:
        kernel.run("%load_ext pgworld\n%world 4\nimport pgworld")
        kernel.run(
            f"%%ranks{PRELUDE}x = distribute_tensor(counting(40), DeviceMesh('cpu', range(4)), [Shard(0)])"
        )
        for source in ("pgworld.show(world['x'])", "kept = pgworld.show(world['x'])\nprint()", "kept"):
            cell = kernel.run(source)
            assert [sorted(data) for data in cell.displays] == [
                ["text/html", "text/plain"]
            ] and not cell.result
        in_ranks = kernel.run("%%ranks\npgworld.show(x)")
        assert "".join(data["text/html"] for data in in_ranks.displays).count("The whole tensor") == 1
        assert not in_ranks.result
        kernel.run("%%ranks\ndist.barrier()\ndist.all_reduce(torch.ones(3))")
        assert re.search(r"Cell In\[\d+\]:3", kernel.run("world.trace.last()").result["text/html"])
        plotted = kernel.run("pgworld.show(world.trace.last())")
        assert [sorted(data) for data in plotted.displays] == [["image/png", "text/plain"]]
        assert kernel.run("import sys; 'matplotlib.pyplot' in sys.modules").value == "False"


def test_ranks_plot_without_touching_matplotlibs_settings(world):
    import matplotlib

    source = """
        with pgworld.tracing() as trace:
            dist.all_reduce(torch.ones(2))
        trace.timeline().png
    """
    with matplotlib.rc_context({"font.size": 31}):
        assert all(image.startswith(b"\x89PNG") for image in world.exec(source))
        assert matplotlib.rcParams["font.size"] == 31


def test_results_of_a_closed_world():
    def shard():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return distribute_tensor(torch.arange(2), mesh["tp"], [Shard(0)])

    panels = whole_of(draw(pgworld.run(shard)))
    assert [(tile.label, tile.values) for tile in panels[1][0]] == [("rank 2", ["0"]), ("rank 3", ["1"])]


def test_names_stay_text(world, tmp_path):
    world["name"] = HOSTILE
    world.exec("""
        odd = init_device_mesh("cpu", (4,), mesh_dim_names=(name,))
        x = distribute_tensor(counting(4), odd, [Shard(0)])
        model = nn.ModuleDict({name: nn.Linear(1, 1)})
        dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1, 2, 3], group_desc=name))
        with pgworld.track_memory(model) as memory:
            memory.mark(name)
    """)
    trace = world.trace.last()
    pages = [draw(world[variable]) for variable in ("odd", "x", "model", "name")]
    pages += [trace.table(), trace.collective(), draw(trace, "estimate", latency=1, bandwidth=1)]
    for page in pages:
        markup = Markup(page.html)
        assert "<script>alert(" in markup.text
        assert markup.tags <= {"div", "table", "tr", "td", "th"} and markup.attributes <= {"class", "style"}
    for plot in (draw({HOSTILE: trace}, title=HOSTILE), draw({HOSTILE: world["memory"]}, title=HOSTILE)):
        plot.save(tmp_path / "plot.svg")
        assert "script" not in Markup(plot.html).tags | Markup((tmp_path / "plot.svg").read_text()).tags
    assert "\x1b" not in draw(Trace([call(0, "barrier", 0, group="\x1b[2J" * 10**6)], 4), "table").text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3,), {}, "cannot show int; show takes a DTensor"),
        (({"a": 1},), {}, "only traces, only memories"),
        ((Trace([], 1), "pie"), {}, "its views are timeline, table, traffic"),
        ((Trace([], 1), " Table"), {"colour": 1}, "no option 'colour'"),
        ((Trace([], 1), "estimate"), {}, "needs a network"),
        ((Trace([], 1), "collective"), {}, "no calls"),
        ((dict.fromkeys(range(7), Trace([], 1)),), {}, "at most 6 timelines"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(pgworld.UsageError, match=message):
        pgworld.show(*arguments, **options)


def test_saving(tmp_path):
    trace = Trace([call(rank, "all_reduce", rank) for rank in range(4)], 4)
    for name, start in (
        ("a.PNG", b"\x89PNG"),
        ("a.pdf", b"%PDF"),
        ("a.html", b"<!doc"),
        ("a.txt", b"Traffic"),
    ):
        trace.traffic().save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(pgworld.UsageError, match=r"saved as \.html, \.txt"):
        trace.table().save(tmp_path / "a.png")


def assert_summarised(picture):
    assert len(picture.html.encode()) + len(picture.text.encode()) < 1_000_000
    assert len(picture.text.splitlines()) < 400


def test_a_full_trace_of_256_ranks_is_summarised():
    members, noise = tuple(range(256)), random.Random(0).random
    records = [
        call(rank, "all_reduce", step + noise(), members=members, number=step)
        for step in range(391)
        for rank in members
    ]
    trace = Trace(records[96:], 256, dropped=96)
    assert len(trace) == 100_000
    for view in ("timeline", "table", "traffic", "collective"):
        assert_summarised(draw(trace, view))
    wide = {"op": "all_to_all", "input_bytes": members, "output_bytes": members}
    everywhere = Trace([dataclasses.replace(record, **wide) for record in records[:256]], 256)
    assert_summarised(everywhere.traffic())
    assert_summarised(everywhere.collective())


def test_huge_tensors_on_thousands_of_ranks_are_summarised():
    with pgworld.World(4096, backend="fake", ranks=[0, 4095]) as world:
        world.exec(PRELUDE)
        world.exec("""
            from torch.distributed.tensor.placement_types import _StridedShard

            mesh = init_device_mesh("cpu", (8, 8, 8, 8))
            placements = [Shard(0), Shard(1), _StridedShard(2, split_factor=1000), Shard(3)]
            local = torch.empty(2, 2, 10**6, 100, device="meta")
            x = DTensor.from_local(local, mesh, placements, shape=(16, 16, 8 * 10**6, 800), stride=(1,) * 4)
        """)
        picture = draw(world["x"])
        assert picture.data["local_shapes"][2000] == (2, 2, 10**6, 100) and "not real" in picture.text
        assert_summarised(picture)
        assert_summarised(draw(world["mesh"]))


def test_on_real_processes():
    with pgworld.World(2, host="processes", trace_data=True) as world:
        world.exec(PRELUDE)
        world.exec("""
            x = distribute_tensor(counting(3), DeviceMesh("cpu", [0, 1]), [Shard(0)])
            with pgworld.tracing() as trace, pgworld.track_memory() as memory:
                dist.all_reduce(torch.ones(2) + rank)
        """)
        assert [tile.values for tile in whole_of(draw(world["x"]))[0][0]] == [["0 1"], ["2"]]
        assert draw(world["memory"]).data["peak_bytes"] == {0: 16, 1: 16}
        logs = world.exec("""
            from torch.distributed.fsdp import fully_shard
            from torch.utils._debug_mode import DebugMode

            model = fully_shard(nn.Linear(2, 3), mesh=x.device_mesh)
            with DebugMode() as log:
                torch.ones(rank)
            log.debug_string()
        """)
        assert draw(logs, "operators").data["first_difference"] == 1
        assert draw(world.exec("model.state_dict()")).data["bytes"] == {0: 24, 1: 12}
        for trace in (world["trace"], world.trace.where(op="all_reduce")):
            assert "3 3" in draw(trace).text
            assert draw(trace, "traffic").data["bytes"] == {(0, 1): 8, (1, 0): 8}
