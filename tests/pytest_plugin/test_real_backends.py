import pytest

import pgworld


def test_the_suite_runs_on_the_backend_that_is_named(suite):
    source = """
        @pytest.mark.world(3)
        def test_free(request):
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total == 3
            print("on", dist.get_backend())

        @pytest.mark.world(2, backend="memory")
        def test_pinned(): assert dist.get_backend() == "memory"
    """
    result = suite.run(source, "--world-backend", "GLOO", "-rP")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["[[]ranks 0-2[]] on gloo"])
    both = suite.run(source, "--world-backend=memory,gloo", "-v")
    both.stdout.fnmatch_lines(
        ["*test_free[[]memory[]] PASSED*", "*test_free[[]gloo[]] PASSED*", "*3 passed*"]
    )


def test_a_backend_that_is_not_available_skips_with_the_reason(suite):
    with pytest.raises(pgworld.BackendUnavailableError) as caught:
        pgworld.World(64, backend="nccl")
    result = suite.run(
        """
        @pytest.mark.world(64)
        def test_from_the_option(): pass

        @pytest.mark.world(64, backend=["memory", "nccl"])
        class Case(unittest.TestCase):
            def test_from_the_marker(self): pass
        """,
        *("--world-backend=nccl", "-rs"),
    )
    result.assert_outcomes(passed=1, skipped=2)
    skips = [line for line in result.outlines if line.startswith("SKIPPED")]
    assert skips
    assert all("test_suite.py" in line and str(caught.value).splitlines()[0] in line for line in skips)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--world-backend=glue", "unknown backend 'glue'; the backends are *gloo*"),
        ("--world-host=mars", "unknown host 'mars'; the hosts are threads, processes*"),
        ("--world-schedules=0", "at least 1, not '0'"),
        ("--world-timeout=soon", "a number of seconds*not 'soon'"),
        ("-oworld_timeout=-1", "world_timeout: *a number of seconds*"),
    ],
)
def test_a_bad_option_stops_the_run(suite, option, message):
    result = suite.run("def test_it(): pass", option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*{message}*"])


def test_the_suite_runs_on_processes(suite):
    result = suite.run(
        """
        from hypothesis import assume, example, given, settings, strategies as st
        from pgworld.testing import assert_collectives
        pytestmark = pytest.mark.world(2)

        @pytest.fixture
        def model(monkeypatch):
            monkeypatch.setenv("PARENT", str(os.getpid()))
            return torch.nn.Linear(1, 1)

        @rank_fixture(params=[3])
        def own(rank, tmp_path, request):
            yield rank + request.param
            dist.barrier()
            open(f"torn-down-{rank}", "x").close()

        @pytest.mark.filterwarnings("error:fatal")
        def test_fixtures(rank, own, model, monkeypatch, caplog, capsys, tmp_path):
            assert str(os.getpid()) != os.environ["PARENT"] and own == rank + 3
            with assert_collectives("all_reduce"):
                dist.all_reduce(model.weight.data)
            monkeypatch.setattr(os, "getlogin", rank)
            logging.warning("%d", rank)
            print(rank)
            assert (caplog.messages, capsys.readouterr().out) == ([str(rank)], f"{rank}\\n")
            with pytest.raises(UserWarning):
                warnings.warn("fatal")

        def test_fails(rank):
            print("said", rank)
            dist.barrier()
            assert [1, rank] == [1, 0]

        def test_did_not_raise():
            with pytest.raises(KeyError): pass

        def test_hangs(rank):
            if rank: dist.barrier()

        def test_skips(rank):
            if rank: pytest.skip("on one rank")
            dist.barrier()

        def test_cannot_travel(pytestconfig): pass

        def test_xfails(): pytest.xfail("known")

        @pytest.mark.world(2, backend="memory")
        def test_needs_threads(): pass

        class Case(unittest.TestCase):
            def setUp(self): self.items = [self.rank]
            def tearDown(self): dist.barrier()

            @pytest.fixture(autouse=True)
            def folder(self, tmp_path): self.folder = tmp_path

            @settings(max_examples=1, database=None)
            @given(st.integers())
            def test_it(self, n):
                assume(True)
                self.assertEqual((self.items, self.folder.is_dir()), ([dist.get_rank()], True))
        """,
        *("--world-host=processes", "--world-schedules=2", "-rs", "-Werror"),
    )
    result.assert_outcomes(passed=2, failed=4, skipped=2, xfailed=1)
    result.stdout.fnmatch_lines(
        [
            *(">*assert [[]1, rank[]] == *", "E*At index 1 diff: 1 != 0", "E*raised on rank 1"),
            *(
                "*Last collectives*",
                "  barrier()*",
                "[[]rank 1[]] said 1",
                "E*DID NOT RAISE*",
                "E*DeadlockError*",
            ),
            "E*UsageError: *pytestconfig*cannot be pickled*",
            *("SKIPPED*test_suite.py*on one rank", "SKIPPED*memory*threads*"),
        ]
    )
    assert len(list(suite.pytester.path.glob("torn-down-*"))) == 2
