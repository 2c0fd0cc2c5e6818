import re

RACE = """
    @pytest.mark.world(3)
    def test_race(rank, tmp_path):
        if rank == 0:
            (tmp_path / "ready").touch()
        assert (tmp_path / "ready").exists()
"""


def test_a_race_is_found_and_the_printed_option_repeats_it(suite):
    suite.run(RACE).assert_outcomes(passed=1)
    found = suite.run(RACE, "--world-schedules", "20")
    found.assert_outcomes(failed=1)
    (command,) = (line for line in found.outlines if line.startswith("pytest test_suite.py::test_race "))
    assert command.split()[-1] == re.search(r"repeat this interleaving with (\S+)", found.stdout.str())[1]
    for _ in range(3):
        again = suite.run(RACE, *command.split()[1:])
        again.assert_outcomes(failed=1)
        assert failing_ranks(again) == failing_ranks(found)


def failing_ranks(result):
    return re.search(r"raised on (ranks? \S+)", result.stdout.str())[1]


def test_each_schedule_has_fresh_fixtures_and_wider_ones_are_kept(suite):
    result = suite.run(
        """
        @pytest.fixture(scope="module")
        def orders():
            seen = []
            yield seen
            assert len(seen) == 6 and len({tuple(order) for order in seen}) > 1
            open("torn-down", "x").close()

        @pytest.fixture
        def order(orders):
            orders.append([])
            return orders[-1]

        class TestIt:
            @pytest.fixture(autouse=True)
            def fresh(self):
                assert not vars(self)
                self.used = True

            @pytest.mark.world(4)
            def test_it(self, rank, order, tmp_path):
                (tmp_path / str(rank)).mkdir()
                order.append(rank)

        @pytest.mark.world(2, schedule=3)
        def test_pinned(rank): open(f"once-{rank}", "x").close()

        def test_unmarked(): open("once", "x").close()
        """,
        "--world-schedules=6",
    )
    result.assert_outcomes(passed=3)
    assert (suite.pytester.path / "torn-down").exists()


def test_an_expected_failure_needs_only_one_schedule(suite):
    source = RACE.replace("@pytest", "@pytest.mark.xfail(strict=True)\n    @pytest")
    suite.run(source, "--world-schedules=20").assert_outcomes(xfailed=1)


def test_a_teardown_that_fails_under_one_schedule_is_reported(suite):
    suite.run(
        """
        @pytest.fixture
        def once():
            yield
            if not os.path.exists("before"):
                os.mkdir("before")
                raise KeyError

        @pytest.mark.world(2)
        def test_it(once): pass
        """,
        "--world-schedules=3",
    ).assert_outcomes(passed=1, errors=1)
