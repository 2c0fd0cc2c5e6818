"""What reaches a rank from outside is its own copy."""

import argparse
import collections
import dataclasses
import dis
import functools
import inspect
import itertools
import os
import threading
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pgworld
from pgworld.isolation.bytecode import usage_of

WEIGHTS = torch.zeros(2)
COUNTER = 0
CACHE = {}


@functools.cache
def cached_rank():
    return dist.get_rank()


class Registry:
    instance = None
    seen: ClassVar[list] = []

    @classmethod
    def get(cls):
        if cls.instance is None:
            cls.instance = dist.get_rank()
        return cls.instance


def add_rank(tensor):
    tensor += dist.get_rank() + 1
    dist.barrier()
    return tensor.flatten()[0].item()


def test_arguments_closures_defaults_and_globals():
    given, closed_over, default, array = torch.zeros(1), torch.zeros(1), torch.zeros(1), np.zeros(1)

    def main(argument, nested, other=default):
        return list(map(add_rank, (argument, nested["deep"][0].tensor, closed_over, other, WEIGHTS, array)))

    box = dataclasses.make_dataclass("Box", ["tensor", "lock"])(torch.zeros(1), threading.Lock())
    assert pgworld.run(main, given, {"deep": [box]}, world_size=2) == [[1] * 6, [2] * 6]
    assert not any(tensor.any() for tensor in (given, closed_over, default, WEIGHTS, box.tensor, array))


def test_an_optimizer_trains_its_ranks_copy_of_the_model():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step(optimizer):
        model(torch.tensor([dist.get_rank() + 1.0])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.weight.item()

    with pgworld.World(2) as world:
        assert [world.run(step, optimizer), world.run(step, optimizer)] == [[-1, -2], [-2, -4]]
    assert model.weight.item() == 0


def test_each_call_gets_fresh_arguments_and_sees_the_callers_changes():
    tensor = torch.zeros(1)
    with pgworld.World(2) as world:
        assert world.run(add_rank, tensor) == world.run(add_rank, tensor) == [1, 2]
        assert world.run(lambda: add_rank(tensor)) == [1, 2]
        tensor.fill_(10)
        assert world.run(lambda: add_rank(tensor)) == [11, 12]


def test_views_gradients_and_results_of_computation_are_copied_faithfully():
    base, parameter = torch.zeros(4), torch.nn.Parameter(torch.ones(1))
    (derived := parameter * 3).backward()

    def main(whole, part):
        part += 1
        return whole.tolist(), parameter.grad.item(), derived.item()

    assert pgworld.run(main, base, base[2:], world_size=2) == [([0, 0, 1, 1], 3, 3)] * 2


def test_globals_of_a_module_that_the_caller_imported():
    def main():
        global COUNTER, CREATED
        rank = dist.get_rank()
        COUNTER += 1
        CREATED = CACHE["rank"] = rank
        Registry.seen.append(rank)
        first = cached_rank(), Registry.get()
        dist.barrier()
        return COUNTER, CREATED, CACHE["rank"], Registry.seen, *first

    assert pgworld.run(main, world_size=2) == [(1, rank, rank, [rank], rank, rank) for rank in range(2)]
    assert (COUNTER, CACHE, Registry.seen, Registry.instance) == (
        0,
        {},
        [],
        None,
    ) and "CREATED" not in globals()


def once(function):
    result = None

    def first_result():
        nonlocal result
        result = function() if result is None else result
        return result

    return first_result


class Singletons(type):
    made: ClassVar[dict] = {}

    def __call__(cls):
        return cls.made.setdefault(cls, super().__call__())


class Parallel(metaclass=Singletons):
    def __init__(self):
        self.rank = dist.get_rank()

    @classmethod
    @functools.cache
    def cached_rank(cls):
        return dist.get_rank()


def remembered_rank(seen=[]):  # noqa: B006
    seen.append(dist.get_rank())
    return seen[0]


def rank_in_globals():
    return globals().setdefault("STORED_RANK", dist.get_rank())


def rank_under_a_lock():
    with LOCK:
        dist.barrier()
    return dist.get_rank()


LOCK, TAGS, first_rank = threading.Lock(), itertools.count(5, 2), once(dist.get_rank)
HIDDEN_STATE = {
    "a decorator's variable": lambda: first_rank(),
    "a metaclass": lambda: Parallel().rank,
    "a cached class method": lambda: Parallel.cached_rank(),
    "a mutable default": lambda: remembered_rank(),
    "globals()": lambda: rank_in_globals(),
    "a lock": lambda: rank_under_a_lock(),
    "a counter": lambda: next(TAGS) - 5 + dist.get_rank(),
}


@pytest.mark.torch_facing
@pytest.mark.parametrize("name", HIDDEN_STATE)
def test_state_behind_a_modules_globals(name):
    for _ in range(2):
        assert pgworld.run(HIDDEN_STATE[name], world_size=3, timeout=60) == [0, 1, 2]


def test_a_shared_condition_keeps_its_lock():
    lock = threading.Lock()

    def main(tensor, lock, condition):
        with lock:
            condition.notify()
        return dist.get_rank()

    arguments = (torch.ones(1), lock, threading.Condition(lock))
    assert pgworld.run(lambda held: main(*held), arguments, world_size=2) == [0, 1]


def test_patching_a_library_by_assignment():
    def main():
        if dist.get_rank() == 0:
            torch.nn.functional.relu = abs
        dist.barrier()
        return torch.nn.functional.relu(torch.tensor(-1)).item()

    assert pgworld.run(main, world_size=2) == [1, 0]
    assert torch.nn.functional.relu is not abs


def test_plain_arguments_and_closures_stay_shared():
    events, given = [], []
    pgworld.run(lambda other: (events.append(dist.get_rank()), other.append(1)), given, world_size=3)
    assert (events, given) == ([0, 1, 2], [1, 1, 1])


def test_what_cannot_be_copied_is_named():
    class Stubborn(torch.nn.Module):
        def __deepcopy__(self, memo):
            raise TypeError("no")

    stubborn = Stubborn()
    with pytest.raises(pgworld.UsageError, match="own copy of stubborn"):
        pgworld.run(lambda: stubborn)


def test_a_namespace_lends_names_until_a_rank_sets_them():
    notebook = {"__name__": "__main__"}
    exec(
        "import torch\nscale, data = 1, torch.zeros(1)\ndef label(): return f'{rank} {scale} {data.item()}'",
        notebook,
    )
    with pgworld.World(2, namespace=notebook) as world:
        assert world.exec("data += rank\nif rank: scale = 1\nlabel()") == ["0 1 0.0", "1 1 1.0"]
        notebook["scale"] = 5
        assert world.exec("label()") == ["0 5 0.0", "1 1 1.0"]
    assert "rank" not in notebook and notebook["data"].item() == 0


def test_mock_patches_stay_on_their_rank():
    def main():
        with mock.patch("os.getlogin", return_value=dist.get_rank()):
            dist.barrier()
            return os.getlogin()

    original = os.getlogin
    assert pgworld.run(main, world_size=3) == [0, 1, 2]
    assert os.getlogin is original


@pytest.mark.parametrize("module", [argparse, dataclasses, torch.nn.functional])
def test_bytecode_is_read_as_dis_reads_it(module):
    code = compile(inspect.getsource(module), "module", "exec")
    found, pending = collections.defaultdict(set), [code]
    for piece in pending:
        pending += filter(inspect.iscode, piece.co_consts)
        for instruction in dis.get_instructions(piece):
            if isinstance(instruction.argval, str):
                found[instruction.opname].add(instruction.argval)
    usage = usage_of(code)
    assert (
        usage.global_loads == found["LOAD_GLOBAL"] | found["LOAD_NAME"] | found["LOAD_FROM_DICT_OR_GLOBALS"]
    )
    assert usage.imports >= found["IMPORT_NAME"]
    assert usage.attribute_stores >= found["STORE_ATTR"] | found["DELETE_ATTR"]
