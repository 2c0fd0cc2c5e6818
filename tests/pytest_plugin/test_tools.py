"""The plug-in beside other tools, in a pytest of its own."""

import json
import sys

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]


def test_a_run_without_marked_tests_does_not_import_torch(pytester):
    pytester.makepyfile("""
        import sys, pytest
        from pgworld.testing import assert_collectives, rank_fixture

        @rank_fixture
        def mesh(): pass

        def test_plain(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("pgworld")
            assert not {"torch", "numpy"} & sys.modules.keys()

        @pytest.mark.world([2, 4], backend="gloo")
        def test_deselected(mesh): pass
    """)
    result = pytester.run(
        *PYTEST, "--strict-markers", "-kplain", "--world-backend=gloo", "--world-host=threads"
    )
    result.assert_outcomes(passed=1, deselected=2)


def test_the_debugger_opens_a_ranks_frame(suite):
    suite.write("""
        @pytest.mark.world(4)
        def test_fails(rank):
            secret = 100 + rank
            assert rank != 2

        @pytest.mark.world(2)
        def test_hangs(rank):
            secret = 200 + rank
            if rank: dist.barrier()

        @pytest.mark.world(2)
        def test_stops(rank):
            secret = 300 + rank
            if rank: breakpoint()
            dist.barrier()

        @pytest.mark.world(2)
        class Case(unittest.TestCase):
            def test_fails(self):
                secret = 400 + self.rank
                assert self.rank == 0
    """)
    result = suite.pytester.run(*PYTEST, "--pdb", stdin=b"p 'is', secret\nc\n" * 4)
    result.stdout.fnmatch_lines([f"*('is', {secret})" for secret in (102, 201, 301, 401)])
    result.assert_outcomes(failed=3, passed=1)


def test_trace_stops_one_rank(suite):
    suite.write("""
        @pytest.mark.world(3)
        def test_it(rank):
            dist.barrier()

        @pytest.mark.world(3)
        class Case(unittest.TestCase):
            def test_it(self, rank):
                dist.barrier()
    """)
    result = suite.pytester.run(*PYTEST, "--trace", stdin=b"p 'rank', rank\nc\n" * 2)
    assert result.stdout.str().count("('rank', 0)") == 2
    result.assert_outcomes(passed=2)


def test_coverage_sees_every_ranks_lines(suite):
    suite.write("""
        @pytest.mark.world(3)
        def test_it(rank):
            if rank == 1:
                one = True
            dist.barrier()
            if rank == 2:
                two = True
            if rank == 3:
                never = True
    """)
    coverage, pytester = [sys.executable, "-m", "coverage"], suite.pytester
    pytester.run(*coverage, "run", "--include=test_suite.py", *PYTEST[1:]).assert_outcomes(passed=1)
    pytester.run(*coverage, "json")
    missing = json.loads((pytester.path / "coverage.json").read_text())["files"]["test_suite.py"][
        "missing_lines"
    ]
    lines = (pytester.path / "test_suite.py").read_text().splitlines()
    assert [lines[number - 1].strip() for number in missing] == ["never = True"]


def test_xdist_carries_ids_and_reports(suite):
    suite.write("""
        @pytest.mark.world([2, 3, 4])
        def test_it(rank):
            dist.barrier()
            print("said", rank)
            assert rank < 3

        @pytest.mark.world([2, 3])
        class Case(unittest.TestCase):
            def test_it(self): dist.barrier()
    """)
    result = suite.pytester.run(*PYTEST, "-n2", "--world-schedules=2", "--junit-xml=report.xml")
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(
        [
            "E*raised on rank 3",
            "*Last collectives*",
            "[[]rank 3[]] said 3",
            "pytest *4ranks* --world-schedule=0",
        ]
    )
    assert "raised on rank 3" in (suite.pytester.path / "report.xml").read_text()
