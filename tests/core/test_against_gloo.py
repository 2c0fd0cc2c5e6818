"""Unmodified programs give the results that they give on real Gloo processes."""

import pytest
import torch.distributed as dist
from support.gloo import assert_same, on_gloo_processes, programs_in
from support.programs import collectives, libraries, tools, training

import pgworld
from pgworld.demo.training import train

pytestmark = pytest.mark.filterwarnings("ignore")
TORCHS_OWN = [program for module in (collectives, training, tools) for program in programs_in(module)]


def name_of(program):
    return program.__name__


def check(program, *args, **options):
    expected = on_gloo_processes(program, *args)
    for settings in options.get("settings", [{}]):
        with pgworld.World(4, timeout=240, **settings) as world:
            assert world.run(dist.get_world_size) == [4] * 4
            assert_same(world.run(program, *args), expected)


@pytest.mark.torch_facing
@pytest.mark.parametrize("program", TORCHS_OWN, ids=name_of)
def test_torchs_own(program):
    check(program, settings=[{}] if program.__name__.startswith("compile") else [{}, {"schedule": 1}])


@pytest.mark.parametrize("program", programs_in(libraries), ids=name_of)
def test_libraries(program):
    check(program)


def test_demo_model():
    check(train, "the quick brown fox jumps over the lazy dog. " * 20, 4, 10)
