"""Every rank may define the same operators, and runs its own kernels."""

import gc

import pytest
import torch
import torch.distributed as dist

import pgworld

pytestmark = pytest.mark.torch_facing
DEFINITION = """
@torch.library.custom_op("pgworld_test::scale", mutates_args=())
def scale(x: torch.Tensor, by: %s) -> torch.Tensor:
    return x * by + rank
"""


def is_defined(name):
    return bool(torch._C._jit_get_schemas_for_operator(name))


def make_repeat(times):
    @torch.library.custom_op("pgworld_test::repeat", mutates_args=())
    def repeat(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(times)

    repeat.register_fake(lambda x: x.new_empty(len(x) * times))
    repeat.register_autograd(lambda context, gradient: gradient.view(times, -1).sum(0))
    return repeat


def test_a_custom_op_has_each_ranks_kernel_shape_and_gradient():
    def main():
        repeat = make_repeat(dist.get_rank() + 1)
        dist.barrier()
        x = torch.ones(2, requires_grad=True)
        compiled = torch.compile(lambda x: repeat(x) * 2, backend="aot_eager", fullgraph=True)
        (y := compiled(x)).sum().backward()
        return len(y), len(torch.ops.pgworld_test.repeat(x.to("meta"))), x.grad.tolist()

    for _ in range(2):
        assert pgworld.run(main, world_size=3) == [(2 * n, 2 * n, [2.0 * n] * 2) for n in (1, 2, 3)]
        assert not is_defined("pgworld_test::repeat")


def test_a_library_whose_kernel_communicates():
    def main():
        def total_(x):
            dist.all_reduce(x)
            return x.add_(rank)

        rank, library = dist.get_rank(), torch.library.Library("pgworld_test_library", "DEF")
        library.define("total_(Tensor(a!) x) -> Tensor(a!)")
        library.impl("total_", total_, "CPU")
        torch.library.register_fake("pgworld_test_library::total_", lambda x: x, lib=library)
        with pytest.raises(RuntimeError, match="multiple times"):
            library.define("total_(Tensor(a!) x) -> Tensor(a!)")
        return torch.ops.pgworld_test_library.total_(torch.ones(1)).item()

    assert pgworld.run(main, world_size=3) == [3, 4, 5]
    assert not is_defined("pgworld_test_library::total_")


def test_a_cell_may_be_changed_and_run_again():
    with pgworld.World(2) as world:
        for kind, by in (("int", 2), ("int", 3), ("float", 0.5)):
            world.exec(DEFINITION % kind)
            gc.collect()
            assert world.exec(f"scale(torch.ones(1), {by}).item()") == [by, by + 1]


def test_two_worlds_keep_their_own():
    with pgworld.World(2) as first:
        first.exec(DEFINITION % "int")
        with pgworld.World(3) as second:
            second.exec(DEFINITION.replace("+", "-") % "int")
            assert second.exec("scale(torch.ones(1), 5).item()") == [5, 4, 3]
        assert first.exec("scale(torch.ones(1), 5).item()") == [5, 6]


def test_the_callers_definition_survives():
    repeat = make_repeat(7)
    try:
        lengths = pgworld.run(lambda: len(make_repeat(dist.get_rank() + 1)(torch.ones(1))), world_size=2)
        assert (lengths, len(repeat(torch.ones(1)))) == ([1, 2], 7)
    finally:
        repeat._lib._destroy()


def test_an_operator_that_outlives_its_world_raises():
    repeat = pgworld.run(make_repeat, 2, world_size=2)[0]
    with pytest.raises(RuntimeError, match="pgworld_test::repeat"):
        repeat(torch.ones(1))
