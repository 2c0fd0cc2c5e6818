import pytest

import pgworld
from pgworld.testing import rank_fixture


def test_ordinary_fixtures_run_once_and_ranks_get_their_own_tensors(suite):
    suite.run("""
        @pytest.fixture(scope="module")
        def model():
            assert not dist.is_initialized()
            open("built", "x").close()
            return torch.nn.Linear(2, 1, bias=False).apply(lambda m: torch.nn.init.zeros_(m.weight))

        @pytest.fixture
        def optimizer(model): return torch.optim.SGD(model.parameters(), lr=1)

        @pytest.fixture
        def batch(): return {"x": [torch.ones(2)]}

        @pytest.fixture
        def seen():
            ranks = []
            yield ranks
            assert sorted(ranks) == [0, 1, 2]

        @pytest.mark.world(3)
        @pytest.mark.parametrize("again", range(2))
        def test_step(rank, model, optimizer, batch, seen, again):
            seen.append(rank)
            model(batch["x"][0].mul_(rank)).backward()
            dist.barrier()
            optimizer.step()
            dist.barrier()
            assert model.weight.tolist() == [[-rank, -rank]]

        def test_untouched(model): assert not model.weight.any()
    """).assert_outcomes(passed=3)


def test_parameters_and_self_are_each_ranks_own(suite):
    suite.run("""
        @pytest.mark.world(3)
        class TestIt:
            def setup_method(self): self.items = []

            @pytest.fixture(autouse=True)
            def remember(self, rank): self.rank = rank

            @pytest.mark.parametrize("options, data", [({"n": 1}, torch.zeros(1))])
            def test_it(self, options, data):
                self.items.append(options.pop("n") + self.rank)
                data += self.rank
                dist.barrier()
                assert self.items == [dist.get_rank() + 1] and data == dist.get_rank()
    """).assert_outcomes(passed=1)


def test_ranks_share_tmp_path(suite):
    suite.run("""
        @pytest.mark.world(3)
        def test_it(rank, tmp_path):
            (tmp_path / str(rank)).touch()
            dist.barrier()
            assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    """).assert_outcomes(passed=1)


EVENTS = """
    def event(text):
        with open("events", "a") as file:
            print(text, file=file)

    @pytest.fixture
    def outer():
        event("outer up")
        yield
        event("outer down")

    @rank_fixture
    def first(outer, rank):
        event(f"{rank} first up")
        yield
        dist.barrier()
        event(f"{rank} first down")

    @rank_fixture
    def second(first, rank, request):
        request.addfinalizer(lambda: event(f"{rank} second down"))
"""


@pytest.mark.parametrize(
    ("body", "outcome", "shown"),
    [
        ("pass", "passed", "*1 passed*"),
        ("assert rank; dist.all_reduce(torch.ones(1))", "failed", "E*assert 0"),
        ("rank and dist.all_reduce(torch.ones(1))", "failed", "E*DeadlockError*"),
        ("dist.barrier(); rank and pytest.skip()", "skipped", "*1 skipped*"),
    ],
)
def test_rank_fixtures_are_torn_down_whatever_happens(suite, body, outcome, shown):
    result = suite.run(f"""{EVENTS}
    @pytest.mark.world(2)
    def test_it(rank, second):
        {body}
    """)
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines([shown])
    result.stdout.no_fnmatch_line("*teardown*raised*")
    events = (suite.pytester.path / "events").read_text().splitlines()
    assert (events[0], events[-1], len(events)) == ("outer up", "outer down", 8)
    for rank in "01":
        assert [e[2:] for e in events if e[0] == rank] == ["first up", "second down", "first down"]


def test_a_mesh_and_a_sharded_model(suite):
    result = suite.run("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor
        pytestmark = pytest.mark.world([2, 4])

        @rank_fixture
        def mesh(world_size): return init_device_mesh("cpu", (world_size,))

        @pytest.fixture(params=[0, 1])
        def sharded(mesh, request):
            return distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Shard(request.param)])

        def test_it(sharded, mesh, world_size):
            assert sharded.device_mesh is mesh and sharded.to_local().numel() == 16 // world_size
            assert sharded.full_tensor().sum() == 120

        @pytest.mark.world(2)
        def test_explained(sharded, rank):
            assert rank == 0 or sharded.to_local().sum() < 0
            dist.barrier()
    """)
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.no_fnmatch_line("*MismatchError*")


def test_errors_in_rank_fixtures(suite):
    result = suite.run("""
        pytestmark = pytest.mark.world(2)

        @rank_fixture
        def bad_setup(rank):
            if rank: raise KeyError("in setup")

        @rank_fixture
        def bad_teardown(rank):
            yield
            if rank: raise KeyError("in teardown")

        def test_setup(bad_setup): pass
        def test_teardown(bad_teardown): pass
        def test_both(bad_teardown): assert 1 == 2
        def test_skip(bad_teardown): pytest.skip()
    """)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(
        [
            *('>*raise KeyError("in setup")', "E*raised on rank 1", "E*raised on rank 1 during teardown"),
            *("E*assert 1 == 2", "E*then the teardown raised KeyError*", "*Traceback of the teardown*"),
        ]
    )


def test_an_autouse_rank_fixture_passes_over_unmarked_tests(suite):
    suite.run("""
        @rank_fixture(autouse=True, name="named")
        def _named(rank, world_size): os.environ["PLACE"] = f"{rank}/{world_size}"

        @pytest.mark.world(2)
        def test_marked(rank): assert os.environ["PLACE"] == f"{rank}/2"

        def test_unmarked(): assert "PLACE" not in os.environ
    """).assert_outcomes(passed=2)


def test_fixtures_asked_for_in_the_body(suite):
    suite.run("""
        @pytest.fixture
        def zeros(): return torch.zeros(1)

        @rank_fixture
        def own(rank): return [rank]

        @pytest.mark.world(2)
        def test_it(request, rank):
            request.getfixturevalue("zeros").add_(rank)
            dist.barrier()
            assert request.getfixturevalue("zeros") == rank
            assert request.getfixturevalue("own") is request.getfixturevalue("own") == [rank]
    """).assert_outcomes(passed=1)


def test_a_rank_fixture_lasts_one_test():
    with pytest.raises(pgworld.UsageError, match="ordinary fixture of that scope"):
        rank_fixture(scope="module")


def test_each_rank_reads_its_own_logs_output_and_warnings(suite):
    result = suite.run("""
        pytestmark = pytest.mark.world(3)

        @pytest.mark.parametrize("name", ["app", "torch.app"])
        def test_caplog(rank, caplog, name):
            with caplog.at_level(logging.INFO if rank else logging.ERROR, name):
                dist.barrier()
                logging.getLogger(name).info("from %d", rank)
                dist.barrier()
            assert caplog.messages == [f"from {rank}"][:rank]
            assert (f"from {rank}" in caplog.text) == bool(rank)
            caplog.clear()
            assert not caplog.records

        @pytest.fixture
        def verbose(caplog): caplog.set_level(logging.DEBUG)

        def test_level_from_a_fixture(verbose, caplog):
            logging.debug("quiet")
            dist.barrier()
            assert caplog.messages == ["quiet"]

        def test_capsys(rank, capsys):
            print("out", rank)
            print("err", rank, file=sys.stderr)
            with capsys.disabled():
                dist.barrier()
                print("uncaptured", rank)
            dist.barrier()
            assert capsys.readouterr() == (f"out {rank}\\n", f"err {rank}\\n")
            print("again")
            assert capsys.readouterr().out == "again\\n"

        def test_capfd(rank, capfdbinary):
            print(rank)
            dist.barrier()
            os.write(2, b"native")
            assert capfdbinary.readouterr() == (b"%d\\n" % rank, b"native")

        def test_recwarn(rank, recwarn):
            warnings.warn("the same")
            dist.barrier()
            assert str(recwarn.pop(UserWarning).message) == "the same" and not recwarn.list

        @pytest.mark.world(1)
        def test_nothing_left():
            assert logging.getLogger("app").level == logging.getLogger("torch.app").level == logging.NOTSET
    """)
    result.assert_outcomes(passed=7)
    result.stdout.fnmatch_lines(["*uncaptured 2"])
