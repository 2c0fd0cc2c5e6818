import threading

import pytest


def test_assertions_are_explained_and_ranks_grouped(suite):
    result = suite.run("""
        @pytest.mark.world(6)
        def test_fails(rank):
            dist.all_reduce(torch.ones(3))
            print("everyone" if rank != 1 else "only one")
            print("to stderr", file=sys.stderr)
            logging.warning("logged by %d", rank)
            if rank == 5:
                raise KeyError("elsewhere")
            assert [1, min(rank, 1)] == [1, 0]
            dist.barrier()
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            ">*assert [[]1, min(rank, 1)[]] == *",
            "E*At index 1 diff: 1 != 0",
            "E*raised on ranks 1-4",
            "E*rank 5 raised KeyError: 'elsewhere'",
            "*- Traceback of rank 5 -*",
            '*raise KeyError("elsewhere")',
            "*- Last collectives -*",
            "ranks 1-5:",
            "  all_reduce(float32[[]3[]], SUM)*test_suite.py:*",
            "rank 0:",
            "  barrier()*",
            "*- Captured stdout call -*",
            "[[]ranks 0,2-5[]] everyone",
            "[[]rank 1[]] only one",
            "[[]ranks 0-5[]] to stderr",
            "[[]rank 3[]] WARNING*logged by 3",
        ]
    )
    assert result.stdout.str().count("At index 1 diff") == 1
    result.stdout.no_fnmatch_line("*/pgworld/*.py:*")


def test_a_report_stays_short_with_many_ranks_and_calls(suite):
    result = suite.run("""
        @pytest.mark.world(64)
        def test_fails(rank):
            for size in range(20):
                dist.all_reduce(torch.ones(size))
            assert rank < 0
    """)
    result.stdout.fnmatch_lines(
        ["E*raised on rank 0", "E*ranks 9-63 failed too", "ranks 0-63:", "*[[]15[]]*"]
    )
    result.stdout.no_fnmatch_line("*float32[[]14[]]*")
    assert len(result.outlines) < 50


def test_output_is_live_and_labelled_without_capture(suite):
    result = suite.run(
        """
        @pytest.mark.world(2)
        def test_prints(rank):
            print("before", end="")
            dist.barrier()
            print("after", rank)
        """,
        "-s",
    )
    result.stdout.fnmatch_lines(["*[[]rank 0[]] before"])
    for rank in range(2):
        result.stdout.fnmatch_lines([f"[[]rank {rank}[]] *after {rank}"])


def test_raises_and_warns_on_some_ranks_or_all(suite):
    result = suite.run("""
        import contextlib
        pytestmark = pytest.mark.world(4)

        def test_raises_on_all():
            with pytest.raises(ValueError, match="no"):
                dist.barrier()
                raise ValueError("no")
            dist.barrier()

        def test_raises_on_one(rank):
            with pytest.raises(ZeroDivisionError) if rank == 2 else contextlib.nullcontext():
                1 / (rank - 2)
            dist.barrier()

        def test_did_not_raise(rank):
            with pytest.raises(ZeroDivisionError):
                1 / (rank % 2)

        def test_warns(rank):
            with pytest.warns(UserWarning) as caught:
                dist.barrier()
                warnings.warn(f"from {rank}")
                dist.barrier()
            assert [str(w.message) for w in caught] == [f"from {rank}"]

        def test_did_not_warn(rank):
            with pytest.warns(UserWarning):
                dist.barrier()
                if rank != 3:
                    warnings.warn("most")
                dist.barrier()

        @pytest.mark.filterwarnings("error")
        def test_filter(rank):
            if rank == 1:
                warnings.warn("fatal")

        def test_summary(): warnings.warn("for the summary")

        def test_returns(): return 1
    """)
    result.assert_outcomes(passed=5, failed=3)
    result.stdout.fnmatch_lines(
        [
            *("E*DID NOT RAISE*", "E*raised on ranks 1,3", "E*DID NOT WARN*", "E*raised on rank 3"),
            *("E*UserWarning: fatal", "*UserWarning: for the summary", "*PytestReturnNotNoneWarning*"),
        ]
    )


@pytest.mark.parametrize(
    ("actions", "outcome"),
    [
        ("skip skip skip", "skipped"),
        ("wait skip wait", "skipped"),
        ("pass pass skip", "skipped"),
        ("xfail wait wait", "xfailed"),
        ("skip xfail wait", "xfailed"),
        ("skip wait fail", "failed"),
        ("xfail fail pass", "failed"),
    ],
)
def test_skip_and_xfail_on_some_ranks(suite, actions, outcome):
    result = suite.run(
        f"""
        @pytest.mark.world(3)
        def test_it(rank):
            action = {actions!r}.split()[rank]
            if action == "wait":
                dist.barrier()
            elif action != "pass":
                getattr(pytest, action)("the reason")
        """,
        "-ra",
    )
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines(["*test_suite.py*the reason*"])


def test_skip_and_xfail_marks(suite):
    suite.run("""
        @pytest.mark.skip
        @pytest.mark.world(0)
        def test_skipped(): pass

        @pytest.mark.xfail(raises=pgworld.DeadlockError, strict=True)
        @pytest.mark.world(2)
        def test_hangs(rank):
            if rank: dist.barrier()

        @pytest.mark.xfail(raises=KeyError)
        @pytest.mark.world(2)
        def test_other_error(rank): assert rank

        @pytest.mark.xfail
        @pytest.mark.world(2)
        def test_passes(): pass
    """).assert_outcomes(skipped=1, xfailed=1, failed=1, xpassed=1)


def test_fail_without_a_traceback_names_the_rank(suite):
    result = suite.run("""
        @pytest.mark.world(3)
        def test_it(rank):
            if rank: pytest.fail("plainly", pytrace=False)
    """)
    result.stdout.fnmatch_lines(["plainly", "raised on ranks 1-2"])


def test_exit_ends_the_session(suite):
    result = suite.run("""
        @pytest.mark.world(2)
        def test_first(rank):
            assert rank
            pytest.exit("enough", returncode=7)

        def test_second(): pass
    """)
    assert result.ret == 7


def test_hangs_fail_and_nothing_leaks(suite):
    threads = set(threading.enumerate())
    result = suite.run("""
        ORIGINALS = time.sleep, pytest.MonkeyPatch.setattr

        @pytest.mark.world(3)
        def test_hang(rank):
            os.environ["LEAK"] = "1"
            torch.set_default_dtype(torch.float64)
            dist.new_group([0, 1])
            if rank:
                dist.barrier()

        @pytest.mark.world(2)
        def test_mismatch(rank):
            dist.all_reduce(torch.ones(1 + rank))

        @pytest.mark.world(3)
        def test_next(rank):
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total == 3 and total.dtype == torch.float32 and "LEAK" not in os.environ

        def test_outside():
            assert not dist.is_initialized() and "RANK" not in os.environ
            assert (time.sleep, pytest.MonkeyPatch.setattr) == ORIGINALS
    """)
    result.assert_outcomes(failed=2, passed=2)
    result.stdout.fnmatch_lines(
        [">*dist.barrier()", "E*DeadlockError*", "test_suite.py:*: DeadlockError", "E*MismatchError*"]
    )
    assert set(threading.enumerate()) <= threads


LOOP = """
    @pytest.mark.world(2%s)
    def test_loop(rank):
        while rank:
            pass

    @pytest.mark.world(2, timeout=None)
    def test_next(): dist.barrier()
"""


@pytest.mark.parametrize(
    ("marker", "args"), [(", timeout=0.1", []), ("", ["--world-timeout=0.1"]), ("", ["-oworld_timeout=0.1"])]
)
def test_a_timeout_catches_an_endless_loop(suite, marker, args):
    result = suite.run(LOOP % marker, *args)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["E*RunTimeoutError*timeout=0.1 s"])


def test_there_is_a_timeout_by_default(suite):
    suite.run("""
        from pgworld.isolation.rank import current_state

        @pytest.mark.world(2)
        def test_it(): assert current_state().endpoint.exchange.options.timeout == 300
    """).assert_outcomes(passed=1)


def test_subtests_name_the_one_that_failed(suite):
    result = suite.run("""
        @pytest.mark.world(2)
        def test_it(rank, subtests):
            for size in range(3):
                with subtests.test("sizes", size=size):
                    dist.barrier()
                    assert size + rank < 2
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*in subtest [[]sizes[]] size=1", "E*raised on rank 1"])


def test_tracebacks_show_none_of_the_plug_ins_frames(suite):
    suite.pytester.makeconftest("""
        import pytest

        @pytest.fixture
        def broken(): raise KeyError
    """)
    result = suite.run("""
        def test_unmarked(broken): pass

        @pytest.mark.world(2)
        def test_found_afterwards(rank):
            if rank: dist.isend(torch.ones(1), 0)
    """)
    result.assert_outcomes(errors=1, failed=1)
    result.stdout.fnmatch_lines(["E*RaceError*", "test_suite.py:*: RaceError"])
    result.stdout.no_fnmatch_line("*/pgworld/*.py:*")
