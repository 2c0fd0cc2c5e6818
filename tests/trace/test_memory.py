import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import pgworld
from pgworld.pictures import draw

LAYER = 64 * 64 * 4
WEIGHTS = 8 * LAYER


def network():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))


def train(how):
    model = network()
    if how == "FSDP":
        mesh = init_device_mesh("cpu", (4,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if how == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with pgworld.track_memory(model, optimizer) as memory:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2, 64)).sum().backward()
            optimizer.step()
    return memory


@pytest.fixture(scope="module")
def memories():
    with pgworld.World(4) as world:
        return {how: world.run(train, how) for how in ("DDP", "ZeRO", "FSDP")}


@pytest.mark.torch_facing
@pytest.mark.parametrize(("how", "ways"), [("DDP", (1, 1, 1)), ("ZeRO", (1, 1, 4)), ("FSDP", (4, 4, 4))])
def test_what_each_technique_shards(memories, how, ways):
    assert [memory.rank for memory in memories[how]] == [0, 1, 2, 3]
    for memory in memories[how]:
        sizes = [memory.final[kind] for kind in ("parameters", "gradients", "optimizer state")]
        assert sizes == [WEIGHTS // parts for parts in ways]


@pytest.mark.torch_facing
def test_what_is_gathered_or_bucketed_is_not_called_an_activation(memories):
    fsdp, ddp = memories["FSDP"][0], memories["DDP"][0]
    assert max(fsdp.course["parameters"]) == WEIGHTS // 4 + LAYER
    assert ddp.final["communication"] == WEIGHTS
    assert max(fsdp.course["activations"]) < LAYER > max(ddp.course["activations"])


@pytest.mark.torch_facing
def test_side_by_side(memories):
    picture = draw(memories)
    peaks = {how: max(each.values()) for how, each in picture.data["peak_bytes"].items()}
    assert peaks["FSDP"] < peaks["ZeRO"] < peaks["DDP"]
    bars, *courses = picture.figure().axes[1:]
    assert [axes.get_title().partition(",")[0] for axes in courses] == ["DDP", "ZeRO", "FSDP"]
    assert max(bar.get_x() + bar.get_width() for bar in bars.patches) * 1024 == pytest.approx(peaks["DDP"])
    assert len(draw(memories, "peak").figure().axes) == 2


@pytest.mark.torch_facing
def test_the_peak_is_memtrackers():
    def step(model, optimizer):
        model(torch.ones(300, 64)).sum().backward()
        optimizer.step()

    models = [network(), network()]
    first, second = ((model, torch.optim.Adam(model.parameters())) for model in models)
    with pgworld.track_memory(*first) as memory:
        step(*first)
    tracker = MemTracker()
    tracker.track_external(*second)
    with tracker:
        step(*second)
    assert memory.peak_bytes == tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert draw(tracker).data["peak_bytes"] == {0: memory.peak_bytes}
    assert "no course" in draw(tracker).text and draw(tracker).png


def test_checkpointing_saves_activations_and_frozen_parameters_have_no_gradients():
    def activations(forward):
        model = network()
        model[0].requires_grad_(False)
        with pgworld.track_memory(model) as memory:
            forward(model, torch.ones(100, 64)).sum().backward()
        assert memory.final == {"parameters": WEIGHTS, "gradients": WEIGHTS - LAYER}
        return max(memory.course["activations"])

    def in_halves(model, x):
        return model[4:](checkpoint(model[:4], x, use_reentrant=False))

    assert 4 * 100 * 64 * 4 < activations(in_halves) < activations(lambda model, x: model(x))


def test_own_labels_and_marks():
    master = {"w": torch.ones(100)}
    with pgworld.track_memory(torch.ones(0), labels={"$master$": master}) as memory:
        cache = torch.ones(50)
        memory.mark("cached")
        memory.label("cache", [cache])
        assert "being tracked" in repr(memory)
        del cache
    assert memory.peak == {"$master$": 400, "cache": 200} and memory.final == {"$master$": 400}
    assert (memory.course["cache"], memory.marks) == ([0, 200, 0], [(1, "cached")])
    (legend,) = draw(pickle.loads(pickle.dumps(memory))).figure().legends
    assert [(t.get_text(), t.get_parse_math()) for t in legend.texts] == [
        ("$master$", False),
        ("cache", False),
    ]
    with pytest.raises(pgworld.UsageError, match="inside the"):
        memory.label("late", master)


def test_a_long_course_is_thinned_but_keeps_its_peak():
    with pgworld.track_memory() as memory:
        for step in range(5000):
            torch.empty(1000 if step == 1234 else 1)
    assert len(memory.operators) <= 2000
    assert max(memory.course["activations"]) == memory.peak_bytes == 4000


def test_one_rank_can_track_alone_and_nothing_is_left_behind():
    def step():
        model = nn.parallel.DistributedDataParallel(network())
        if dist.get_rank() == 0:
            return model(torch.ones(500, 64)).sum().backward()
        with pgworld.track_memory(model) as memory:
            model(torch.ones(1, 64)).sum().backward()
        before = copy.deepcopy(memory.final)
        assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
        del model
        assert memory.final == before
        return memory

    results = pgworld.run(step, world_size=2)
    assert max(results[1].course["activations"]) < 500 * 64
    assert list(draw(results).data["peak_bytes"]) == [1]


def test_an_empty_block_and_bad_input():
    with pgworld.track_memory() as memory:
        pass
    assert memory.peak_bytes == 0 and draw(memory).png
    with pytest.raises(pgworld.UsageError, match="not str"), pgworld.track_memory("model"):
        pass


@pytest.mark.torch_facing
def test_a_model_too_large_for_the_machine():
    def plan():
        mesh = init_device_mesh("cpu", (4,))
        with FakeTensorMode():
            weight = nn.Parameter(
                distribute_tensor(torch.ones(2**16, 2**16), mesh, [Shard(0)], src_data_rank=None)
            )
            with pgworld.track_memory(weight) as memory:
                weight.detach().sin()
        return memory.peak

    assert pgworld.run(plan) == [{"parameters": 2**32, "activations": 2**32}] * 4


@pytest.mark.torch_facing
def test_a_pipeline_keeps_fewer_activations_under_1f1b():
    def first_stage(schedule):
        rank, x = dist.get_rank(), torch.ones(800, 64)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Tanh(), nn.Tanh())
        steps = schedule(
            PipelineStage(model, rank, 2, torch.device("cpu")), 8, loss_fn=nn.functional.mse_loss
        )
        with pgworld.track_memory(model) as memory:
            steps.step(x) if rank == 0 else steps.step(target=x)
        return memory.peak_bytes

    with pgworld.World(2) as world:
        assert world.run(first_stage, Schedule1F1B)[0] < world.run(first_stage, ScheduleGPipe)[0]


@pytest.mark.torch_facing
def test_hand_made_shards_have_gradients_and_older_data_is_no_activation():
    data, shard = torch.ones(1024), torch.ones(16)
    optimizer = torch.optim.SGD([shard])
    with pgworld.track_memory(optimizer) as memory:
        shard.grad = data.chunk(64)[0] * 2
        optimizer.step()
    assert memory.peak == {"parameters": 64, "gradients": 64, "other": 4096}
