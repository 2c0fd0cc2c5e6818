"""A rank's copy of a global lasts until the caller changes the original, in whatever way."""

import array
import collections
import copy
import itertools
import random
import sys

import numpy as np
import pytest
import torch

import pgworld

held = part = model = optimizer = None


def shown(value):
    return repr(value)


def drawn(draw):
    return lambda generator: draw(copy.deepcopy(generator))


def replace_key(counter):
    counter["b"] = counter.pop("a")


CHANGES = {
    "an item moves to the next list": (lambda: [["a"], []], lambda v: v[1].append(v[0].pop()), shown),
    "an item moves to the last list": (lambda: [[], ["a"]], lambda v: v[0].append(v[1].pop()), shown),
    "a key of a Counter": (lambda: collections.Counter("a"), replace_key, shown),
    "a bytearray": (lambda: bytearray(b"ab"), bytearray.reverse, shown),
    "a counter": (itertools.count, next, shown),
    "an array": (lambda: np.arange(4), lambda v: v.fill(7), shown),
    "a strided array": (lambda: np.arange(8)[::2], lambda v: v.fill(7), shown),
    "an array is sorted": (lambda: np.array(["b", "a"]), np.ndarray.sort, shown),
    "an array of objects": (lambda: np.array([None, "a"]), lambda v: v.fill(7), shown),
    "a write to .data": (
        lambda: torch.nn.Linear(1, 1),
        lambda v: v.bias.data.add_(1),
        lambda v: v.bias.item(),
    ),
    "a new .data": (lambda: torch.zeros(2), lambda v: setattr(v, "data", torch.zeros(1, 2)), shown),
    "a write through numpy": (lambda: torch.zeros(2), lambda v: v.numpy().fill(1), shown),
    "requires_grad": (lambda: torch.zeros(2), torch.Tensor.requires_grad_, shown),
    "a sparse tensor": (lambda: torch.eye(2).to_sparse(), lambda v: v.mul_(2), shown),
    "torch's generator": (torch.Generator, lambda v: v.manual_seed(5), torch.Generator.initial_seed),
    "Python's generator": (random.Random, lambda v: v.seed(5), drawn(lambda v: v.random())),
    "numpy's generator": (np.random.default_rng, lambda v: v.random(), drawn(lambda v: v.random())),
    "numpy's older one": (np.random.RandomState, lambda v: v.seed(5), drawn(lambda v: v.rand())),
}


@pytest.fixture(scope="module", params=["threads", "processes"])
def pair(request):
    with pgworld.World(2, host=request.param) as world:
        yield world


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_ranks_and_nothing_else_replaces_their_copies(pair, name, monkeypatch):
    if name == "a counter" and pair.options.host != "threads" and sys.version_info >= (3, 14):
        pytest.skip("it can no longer be pickled")
    make, change, read = CHANGES[name]
    monkeypatch.setitem(globals(), "held", {"value": make(), "runs": 0})

    def look():
        held["runs"] += 1
        return read(held["value"]), held["runs"]

    before = read(held["value"])
    assert [pair.run(look), pair.run(look)] == [[(before, 1)] * 2, [(before, 2)] * 2]
    change(held["value"])
    assert read(held["value"]) != before
    assert pair.run(look) == [(read(held["value"]), 1)] * 2


@pytest.mark.torch_facing
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LazyLinear(1),
        lambda: torch.empty(1 << 40, device="meta"),
        lambda: torch.empty(0),
        lambda: torch.ones(2, 2).to_sparse_csr().to_sparse_coo(),
        lambda: torch.inference_mode()(torch.ones)(2),
        lambda: np.zeros((0, 2)),
        lambda: np.zeros(2, dtype="datetime64[s]"),
        lambda: np.ma.masked_array([1.0, 2.0], [0, 1]),
    ],
)
def test_values_with_no_plain_memory_are_taken_as_unchanged(make, monkeypatch):
    monkeypatch.setitem(globals(), "held", {"value": make(), "runs": 0})

    def count():
        held["runs"] += 1
        return held["runs"]

    with pgworld.World(2) as world:
        assert [world.run(count), world.run(count)] == [[1, 1], [2, 2]]


def train():
    optimizer.zero_grad()
    model(torch.ones(1)).backward()
    optimizer.step()
    return model.weight.item()


@pytest.mark.parametrize(
    ("change", "weights"),
    [
        (lambda: optimizer.param_groups[0].update(lr=0.5), [-1.5, -2]),
        (lambda: model.eval(), [-2, -3]),
        (lambda: model.weight.data.fill_(5), [4, 3]),
        (lambda: model.load_state_dict({"weight": torch.zeros(1, 1)}), [-1, -2]),
    ],
    ids=["the rate", "the mode", "the weights", "the weights, to what they were"],
)
def test_a_model_and_its_optimizer_stay_connected_when_one_changes(pair, change, weights, monkeypatch):
    monkeypatch.setitem(globals(), "model", torch.nn.Linear(1, 1, bias=False))
    monkeypatch.setitem(globals(), "optimizer", torch.optim.SGD(model.parameters(), lr=1))
    torch.nn.init.zeros_(model.weight)
    assert pair.run(train) == [-1, -1]
    change()
    assert [pair.run(train), pair.run(train)] == [[weight] * 2 for weight in weights]


def test_two_names_for_one_object_stay_so(pair, monkeypatch):
    monkeypatch.setitem(globals(), "part", [1])
    monkeypatch.setitem(globals(), "held", {"part": part})

    def add():
        part.append(2)
        return copy.deepcopy(held)

    assert pair.run(add) == [{"part": [1, 2]}] * 2
    held["more"] = True
    assert pair.run(add) == [{"part": [1, 2, 2], "more": True}] * 2
    part.append(3)
    assert pair.run(add) == [{"part": [1, 3, 2], "more": True}] * 2


def test_views_that_arrive_together_share_their_memory(pair, monkeypatch):
    monkeypatch.setitem(globals(), "held", torch.zeros(2))
    monkeypatch.setitem(globals(), "part", held[1:])

    def add():
        part.add_(1)
        return held.tolist()

    assert pair.run(add) == [[0, 1]] * 2
    held.fill_(5)
    assert pair.run(add) == [[5, 6]] * 2


def test_a_part_that_changed_is_not_carried_into_a_new_holder(pair, monkeypatch):
    monkeypatch.setitem(globals(), "held", [inner := [torch.zeros(1)]])
    assert pair.run(lambda: held[0][0].item()) == [0, 0]
    inner[0].add_(1)
    monkeypatch.setitem(globals(), "held", [inner])
    assert pair.run(lambda: held[0][0].item()) == [1, 1]


def test_a_change_inside_another_librarys_object(pair, monkeypatch):
    monkeypatch.setitem(globals(), "held", {"data": [array.array("i", [1])]})
    assert pair.run(lambda: held["data"][0].tolist()) == [[1]] * 2
    held["data"][0].append(2)
    assert pair.run(lambda: held["data"][0].tolist()) == [[1, 2]] * 2


class Unopenable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_variable_that_ranks_could_not_unpickle_arrives_once_it_is_mended():
    namespace = {"settings": {"sizes": [1, 2], "extra": Unopenable()}}
    with pgworld.World(2, host="processes", namespace=namespace) as world:
        with pytest.raises(pgworld.UsageError, match=r"settings cannot be unpickled.*not a number"):
            world.exec("settings")
        del namespace["settings"]["extra"]
        assert world.exec("settings") == [{"sizes": [1, 2]}] * 2
