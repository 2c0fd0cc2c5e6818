import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.pictures import Markup, blocks_of, cards_of, numbers_in, whole_of
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from pgworld.pictures import draw, layout
from pgworld.pictures.blocks import Table
from pgworld.pictures.palette import colour_of


def picture_of(world, source, **options):
    values = world.exec(source)
    calls = len(world.trace)
    picture = draw(values, **options)
    assert len(values) == 4 and len(world.trace) == calls
    return picture


def holders(picture):
    return [[[list(tile.ranks) for tile in row] for row in panel] for panel in whole_of(picture)]


@pytest.mark.torch_facing
@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(1, 60), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=3))
def test_the_layout_is_torchs(size, choices):
    cuts = [layout.Cut(dim, ways, split) for dim, (ways, split) in enumerate(choices)]
    runs = layout.runs(size, cuts, size)
    for coordinate in itertools.product(*(range(cut.ways) for cut in cuts)):
        held = torch.arange(size)
        for (_, ways, split), place in zip(cuts, coordinate):
            placement = _StridedShard(0, split_factor=split) if split > 1 else Shard(0)
            held = placement._split_tensor(held, ways, with_padding=False)[0][place]
        own = [run for run in runs if tuple(run.places.values()) == coordinate]
        assert layout.local_size(size, cuts, coordinate) == len(held) == sum(run.size for run in own)
        for run in own:
            assert held[run.local_start :][: run.size].tolist() == list(range(run.start, run.stop))


@pytest.mark.torch_facing
def test_two_dimensions(world):
    picture = picture_of(world, "distribute_tensor(counting(2, 4), mesh, [Shard(1), Shard(0)])")
    assert holders(picture) == [[[[0], [2]], [[1], [3]]]]
    assert [numbers_in(tile) for tile in whole_of(picture)[0][1]] == [[[4, 5]], [[6, 7]]]
    assert "Shard(1) over dp, Shard(0) over tp" in Markup(picture.html).text
    assert all(colour_of(rank) in picture.html for rank in range(4))


def test_four_dimensions(world):
    picture = picture_of(world, "distribute_tensor(counting(6, 3, 10, 8), mesh, [Shard(0), Shard(-1)])")
    assert holders(picture) == [[[[0], [1]]], [[[2], [3]]]]
    assert "[3:6, 0:3, :, :]" in picture.text
    assert not any(tile.values for tile in cards_of(picture))


def test_three_dimensions_with_values(world):
    picture = picture_of(world, "distribute_tensor(counting(3, 1, 2), mesh, [Shard(0), Shard(2)])")
    assert [[numbers_in(tile) for tile in panel[0]] for panel in whole_of(picture)] == [
        [[[first]], [[first + 1]]] for first in (0, 2, 4)
    ]


def test_replicas(world):
    picture = picture_of(world, "distribute_tensor(counting(4), mesh, [Replicate(), Shard(0)])")
    assert holders(picture) == [[[[0, 2], [1, 3]]]]
    assert "2 copies" in picture.text and not picture.notes
    unequal = picture_of(
        world, "DTensor.from_local(torch.ones(2) * (rank == 3), mesh, [Replicate(), Shard(0)])"
    )
    assert unequal.notes == ["Replicas should be equal, but the copies on ranks 1,3 differ."]


@pytest.mark.parametrize(("op", "whole"), [("sum", [6, 10]), ("avg", [1.5, 2.5]), ("max", [3, 4])])
def test_partial(world, op, whole):
    picture = picture_of(world, f"DTensor.from_local(counting(2) + rank, line, [Partial({op!r})])")
    [[[tile]]] = whole_of(picture)
    assert (tile.label, tile.style, numbers_in(tile)) == (f"{op} of ranks 0-3", "summed", [whole])
    assert [numbers_in(card) for card in cards_of(picture)] == [[[rank, rank + 1]] for rank in range(4)]


@pytest.mark.torch_facing
def test_strided_as_fsdp_over_tensor_parallel_makes_it(world):
    source = """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        layer = nn.Linear(1, 8, bias=False)
        layer.weight.data = counting(8, 1)
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"]).weight
    """
    picture = picture_of(world, source)
    assert holders(picture) == [[[[0]], [[2]], [[1]], [[3]]]]
    assert [row for (tile,) in whole_of(picture)[0] for row in numbers_in(tile)] == [[n] for n in range(8)]
    assert "StridedShard(0, split_factor=2) over dp" in draw(world["layer"]).data["placements"]["weight"]


def test_uneven_and_empty(world):
    picture = picture_of(world, "distribute_tensor(counting(5, 2), line, [Shard(0)])")
    assert picture.data["local_shapes"] == {0: (2, 2), 1: (2, 2), 2: (1, 2), 3: (0, 2)}
    assert [(card.details[0], card.style) for card in cards_of(picture)[2:]] == [
        ("[1, 2], 8 B", "solid"),
        ("[0, 2], empty", "hollow"),
    ]
    assert picture.notes[0].startswith("Uneven")


def test_shapes_that_contradict_the_placement_are_reported(world):
    source = "DTensor.from_local(torch.ones(rank), line, [Shard(0)], shape=(6,), stride=(1,))"
    assert "ranks 0-1,3 is not what the placements imply" in picture_of(world, source).text


@pytest.mark.torch_facing
def test_slices_of_a_mesh_and_meshes_of_some_ranks(world):
    assert holders(picture_of(world, "distribute_tensor(counting(2), mesh['dp'], [Shard(0)])")) == [
        [[[0], [2]]],
        [[[1], [3]]],
    ]
    some = picture_of(world, "distribute_tensor(counting(2), DeviceMesh('cpu', [1, 3]), [Shard(0)])")
    assert holders(some) == [[[[1], [3]]]] and "Outside the mesh, with no data: ranks 0,2" in some.text


@pytest.mark.torch_facing
def test_a_redistribution_that_nobody_waited_for(world):
    world.exec("x = distribute_tensor(counting(4), line, [Shard(0)])")
    [[[tile]]] = whole_of(picture_of(world, "y = x.redistribute(line, [Replicate()], async_op=True); y"))
    assert numbers_in(tile) == [[0, 1, 2, 3]]
    assert all("0 1 2 3" in text for text in world.exec("pgworld.pictures.draw(y).text"))


@pytest.mark.parametrize(
    ("tensor", "shown"),
    [
        ("torch.tensor(2.5)", "2.50"),
        ("torch.ones(0, 3)", "empty"),
        ("torch.tensor([True, False])", "True False"),
        ("torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)", "1.50"),
        ("torch.tensor([float('nan'), float('inf')])", "nan inf"),
        ("torch.tensor([1 + 2j])", "1+2j"),
        ("torch.tensor([2**60 + 1])", str(2**60 + 1)),
        ("torch.ones(2, 2, device='meta')", "16 B"),
    ],
)
def test_every_kind_of_element(world, tensor, shown):
    for source in (tensor, f"DTensor.from_local({tensor}, line, [Replicate()])"):
        text = picture_of(world, source).text
        assert shown in text and "differ" not in text


@pytest.mark.torch_facing
def test_one_rank_alone_draws_the_whole_layout_and_disturbs_no_mode(world):
    world.exec("x = distribute_tensor(counting(4), line, [Shard(0)])")
    source = """
        from torch.utils._debug_mode import DebugMode

        with DebugMode() as mode:
            picture = pgworld.pictures.draw(x)
        picture, mode.debug_string()
    """
    calls = len(world.trace)
    [(picture, log)] = world.exec(source, ranks=2)
    assert [numbers_in(tile) for tile in whole_of(picture)[0][0]] == [[], [], [[2]], []]
    assert (log, len(world.trace)) == ("", calls)
    assert draw(world["x"][2]).text == picture.text


def test_a_models_placements_and_bytes(world):
    source = """
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5, affine=False))
        model[0].weight = nn.Parameter(distribute_tensor(model[0].weight.data, line, [Shard(0)]))
        model
    """
    picture = picture_of(world, source)
    assert picture.data == {
        "bytes": {0: 44, 1: 44, 2: 32, 3: 20},
        "placements": {"0.weight": "Shard(0)", "0.bias": "local"},
    }
    (table,) = blocks_of(picture, Table)
    assert list(map(str, table.rows[0])) == [
        "0.weight",
        "float32[5, 3]",
        "Shard(0)",
        "24 B",
        "24 B",
        "12 B",
        "0 B",
    ]
    assert "Buffers take up to 48 B" in picture.text
    assert picture_of(world, "model.state_dict()").data["bytes"][3] == 20 + 48


def test_pipeline_stages_and_many_layers(world):
    stages = picture_of(world, "nn.ModuleDict({f'stage{rank}': nn.Linear(1, rank + 1, bias=False)})")
    assert list(map(str, blocks_of(stages, Table)[0].rows[2][3:])) == ["", "", "12 B", ""]
    deep = picture_of(world, "nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(100))")
    [row] = blocks_of(deep, Table)[0].rows
    assert (row[0], str(row[3]), deep.data["bytes"][0]) == ("*.weight (100 alike)", "1.56 KiB", 1600)


@pytest.mark.torch_facing
def test_a_meshs_groups_are_torchs(world):
    groups = draw(world["mesh"]).data["groups"]
    assert groups == {"dp": [[0, 2], [1, 3]], "tp": [[0, 1], [2, 3]]}
    for name in groups:
        real = world.exec(f"dist.get_process_group_ranks(mesh.get_group({name!r}))")
        assert all(own in groups[name] for own in real)
    assert picture_of(world, "mesh['dp']").data["groups"] == {"dp": groups["dp"]}


def test_several_dtensors_of_one_rank_are_not_mixed_up(world):
    world.exec("x = distribute_tensor(counting(4), line, [Shard(0)]); y = x * 2")
    picture = draw([world["x"][3], world["y"][3]])
    assert [numbers_in(card) for card in cards_of(picture)] == [[[3]], [[6]]]


@pytest.mark.torch_facing
def test_a_norm_is_not_added_up_and_a_flat_shard_is_not_called_whole(world):
    [[[tile]]] = whole_of(picture_of(world, "distribute_tensor(counting(4), line, [Shard(0)]).norm()"))
    assert (tile.label, tile.values) == ("norm of ranks 0-3", [])
    world.exec("from torch.distributed.fsdp import FullyShardedDataParallel as Flat")
    picture = picture_of(world, "Flat(nn.Linear(3, 4), device_id=torch.device('cpu'))")
    assert list(picture.data["placements"].values()) == ["flat shard"] and picture.data["bytes"][3] == 16


def test_eight_ranks_of_a_pipeline_share_two_columns():
    stages = [{f"stage{rank // 4}": torch.ones(2)} for rank in range(8)]
    (table,) = blocks_of(draw(stages), Table)
    assert table.header[3:] == ["ranks 0-3", "ranks 4-7"]
