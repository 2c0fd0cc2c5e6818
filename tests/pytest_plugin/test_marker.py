import pytest


def ids(result):
    return [line.partition("::")[2] for line in result.outlines if line.startswith("test_suite.py::")]


def test_every_rank_runs_the_test_in_one_group(suite):
    result = suite.run("""
        @pytest.mark.world(4)
        def test_sum(rank, world_size):
            total = torch.tensor(rank)
            dist.all_reduce(total)
            assert (total, world_size, rank) == (6, 4, dist.get_rank())
            open(f"ran-{rank}", "x").close()

        def test_unmarked():
            assert not dist.is_initialized()
    """)
    result.assert_outcomes(passed=2)
    assert sorted(path.name for path in suite.pytester.path.glob("ran-*")) == [f"ran-{r}" for r in range(4)]


def test_lists_become_readable_ids(suite):
    source = """
        @pytest.mark.world([1, 4], backend=["memory", "gloo"])
        def test_both(world_size, request):
            assert dist.get_world_size() == world_size
            assert f"[{world_size}rank" in request.node.name and dist.get_backend() in request.node.name

        @pytest.mark.world(2, seed=range(2))
        @pytest.mark.parametrize("n", [7])
        def test_seeds(n): pass

        @pytest.mark.world([2, pytest.param(3, marks=pytest.mark.skip, id="odd")])
        def test_param(): pass

        @pytest.mark.world(2, backend="memory")
        def test_plain(): pass
    """
    assert ids(suite.run(source, "--collect-only", "-q")) == [
        *(f"test_both[{size}-{backend}]" for size in ("1rank", "4ranks") for backend in ("memory", "gloo")),
        *("test_seeds[seed=0-7]", "test_seeds[seed=1-7]", "test_param[2ranks]", "test_param[odd]"),
        "test_plain",
    ]
    suite.run(source).assert_outcomes(passed=8, skipped=1)


def test_the_closest_marker_wins(suite):
    suite.run("""
        pytestmark = pytest.mark.world(2)

        def test_module(): assert dist.get_world_size() == 2

        @pytest.mark.world(world_size=3)
        class TestClass:
            size = 3
            def test_class(self): assert dist.get_world_size() == self.size

            @pytest.mark.world
            def test_method(self): assert dist.get_world_size() == 4

            @staticmethod
            def test_static(rank): assert rank == dist.get_rank()

        @pytest.mark.world(5)
        class TestSubclass(TestClass):
            size = 5

        @pytest.mark.world(3)
        @pytest.mark.parametrize("size", [3, pytest.param(6, marks=pytest.mark.world(6))])
        def test_param(size): assert dist.get_world_size() == size

        @pytest.mark.world
        @pytest.mark.parametrize("world_size", [1, 3])
        def test_parametrized_size(world_size): assert dist.get_world_size() == world_size
    """).assert_outcomes(passed=11)


def test_options_reach_the_world(suite):
    suite.run("""
        @pytest.mark.world(2, seed=5)
        def test_seed(rank, expected): assert torch.rand(1).item() == expected[rank]

        @pytest.fixture
        def expected():
            return list(pgworld.run(lambda: torch.rand(1).item(), world_size=2, seed=5))

        @pytest.mark.world(512, backend="fake", ranks=[0, 511])
        def test_some_ranks(rank, world_size): assert rank in (0, 511) and world_size == 512

        @pytest.mark.world(2)
        async def test_coroutine(rank): assert rank == 0
    """).assert_outcomes(passed=2, failed=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("0", "world size must be an integer from 1*not 0"),
        ("'four'", "not 'four'"),
        ("None", "not None"),
        ("10**6", "from 1 to 4,096 ranks"),
        ("2, 4", "takes one size*in a list"),
        ("[]", "the list for world_size is empty"),
        ("[[2]]", "world size must be an integer"),
        ("2, backend=[]", "the list for backend is empty"),
        ("2, backend='glue'", "unknown backend 'glue'*gloo"),
        ("2, sead=1", "unknown option 'sead'*Did you mean 'seed'"),
        ("2, timeout=-1", "timeout must be a positive number"),
    ],
)
def test_a_bad_marker_is_an_error_of_that_test_alone(suite, arguments, message):
    result = suite.run(f"""
        @pytest.mark.world({arguments})
        def test_bad(rank): pass

        @pytest.mark.world(2)
        def test_good(): pass
    """)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*ERROR at setup of test_bad*", f"bad @pytest.mark.world: *{message}*"])


def test_one_bad_size_leaves_the_others(suite):
    suite.run("""
        @pytest.mark.world([2, -1, 3])
        def test_sizes(): pass
    """).assert_outcomes(passed=2, errors=1)


def test_rank_without_the_marker(suite):
    result = suite.run("""
        @rank_fixture
        def mesh(): raise AssertionError

        @pytest.fixture
        def shard(rank): raise AssertionError

        def test_rank(rank): pass
        def test_size(world_size): pass
        def test_rank_fixture(mesh): pass
        def test_indirectly(shard): pass
        def test_dynamically(request): request.getfixturevalue("rank")

        @pytest.mark.parametrize("rank, world_size", [(0, 1)])
        def test_own_names(rank, world_size): assert (rank, world_size) == (0, 1)
    """)
    result.assert_outcomes(errors=4, failed=1, passed=1)
    names = ("rank", "world_size", "mesh", "rank", "rank")
    result.stdout.fnmatch_lines([f"the fixture '{name}' *@pytest.mark.world(4)*" for name in names])


def test_a_marker_added_by_a_hook(suite):
    suite.pytester.makeconftest("""
        import pytest

        def pytest_collection_modifyitems(items):
            items[0].add_marker(pytest.mark.world(3))
            items[1].add_marker(pytest.mark.world([2, 3]))
    """)
    result = suite.run("""
        def test_one(): assert dist.get_world_size() == 3
        def test_list(): pass
    """)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*must be one value here*"])
