import textwrap

import pytest

IMPORTS = """
from hypothesis import assume, event, example, given, note, settings, strategies as st, target
few = settings(max_examples=12, database=None, derandomize=True)
"""


def run(suite, source, *args):
    return suite.run(IMPORTS + textwrap.dedent(source), *args)


@pytest.mark.parametrize("order", [1, -1])
def test_every_rank_has_its_own_copy_of_one_example(suite, order):
    above, below = ["@pytest.mark.world([2, 3])", "@given(st.lists(st.integers()), st.data())"][::order]
    result = run(
        suite,
        f"""
        @rank_fixture
        def fresh(): return []

        @few
        {above}
        {below}
        def test_it(rank, world_size, fresh, items, data):
            assume(len(items) != 1)
            target(len(items))
            event("ran")
            fresh.append(rank)
            items.append(data.draw(st.integers()))
            everyones = [None] * world_size
            dist.all_gather_object(everyones, items)
            assert everyones == [items] * world_size and fresh == [rank]
        """,
        "-Werror",
    )
    result.assert_outcomes(passed=2)


def test_failures_and_hangs_shrink(suite):
    result = run(
        suite,
        """
        @pytest.mark.world(2)
        @settings(few, max_examples=100)
        @given(n=st.integers(0, 1000))
        def test_fails(rank, n):
            note("noted")
            dist.all_reduce(torch.ones(n))
            assert rank == 0 or n < 17

        @pytest.mark.world(2)
        @settings(few, max_examples=100)
        @given(n=st.integers(0, 1000))
        def test_hangs(rank, n):
            if rank or n < 5:
                dist.barrier()
        """,
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        ["E*raised on rank 1", "E*n=17,", "  all_reduce(float32[[]17[]], SUM)*", "E*DeadlockError*", "E*n=5,"]
    )
    assert len([line for line in result.outlines if line.startswith("E") and "noted" in line]) == 1
    result.stdout.no_fnmatch_line("*/pgworld/*.py:*")


def test_methods(suite):
    run(
        suite,
        """
        pytestmark = pytest.mark.world([2, 3])

        class TestPlain:
            @few
            @example(5)
            @given(st.integers())
            def test_it(self, rank, n):
                assert not hasattr(self, "n")
                self.n = n + rank
                dist.barrier()
                assert self.n == n + dist.get_rank()

        class Case(unittest.TestCase):
            def setUp(self): self.items = [self.rank]

            @few
            @given(st.integers())
            def test_it(self, n):
                self.items.append(n)
                dist.barrier()
                self.assertEqual(self.items, [dist.get_rank(), n])
        """,
    ).assert_outcomes(passed=4)


def test_the_health_check_still_sees_ordinary_fixtures(suite):
    result = run(
        suite,
        """
        @pytest.mark.world(2)
        @given(n=st.integers())
        def test_it(tmp_path, n): pass
        """,
    )
    result.stdout.fnmatch_lines(["*FailedHealthCheck*function-scoped fixture 'tmp_path'*"])
