def test_set_up_and_tear_down_run_on_every_rank(suite):
    result = suite.run(
        """
        def event(text):
            with open("events", "a") as file:
                print(text, file=file)

        @pytest.mark.world(2)
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                event("class")
                cls.weights = torch.zeros(1)

            def setUp(self):
                self.items = [dist.get_rank()]
                self.addCleanup(event, f"{self.rank} cleanup")
                event(f"{self.rank} setUp")

            def tearDown(self):
                dist.barrier()
                event(f"{self.items[0]} tearDown")

            def test_a_passes(self, rank):
                self.weights += rank
                dist.barrier()
                self.assertEqual((self.items, self.weights, self.world_size), ([rank], rank, 2))

            def test_b_fails(self):
                self.assertEqual(self.rank, 0)
                dist.all_reduce(self.weights)
        """
    )
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*AssertionError: 1 != 0", "E*raised on rank 1", "*Last collectives*"])
    events = (suite.pytester.path / "events").read_text().splitlines()
    assert events.count("class") == 1
    for rank in "01":
        assert [event[2:] for event in events if event[0] == rank] == ["setUp", "tearDown", "cleanup"] * 2


CASE = """
    class Case(unittest.TestCase):
        @pytest.mark.world([2, 3], backend=["memory"])
        def test_sizes(self): self.assertEqual(dist.get_world_size(), 3)

        def test_unmarked(self): self.assertFalse(dist.is_initialized())
"""


def test_lists_make_a_test_of_each(suite):
    result = suite.run(CASE, "-v")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*::test_sizes[[]2ranks-memory[]] FAILED*", "*[[]3ranks-memory[]] PASSED*"])
    suite.run(CASE, "test_suite.py::Case::test_sizes[3ranks-memory]").assert_outcomes(passed=1)
    suite.run(CASE, "test_suite.py::Case::test_sizes", "--world-schedules=2").assert_outcomes(
        passed=1, failed=1
    )


def test_unittests_own_outcomes(suite):
    result = suite.run("""
        @pytest.mark.world(2)
        class Case(unittest.TestCase):
            @unittest.skip("never")
            def test_decorated(self): raise AssertionError

            def test_skips(self):
                if self.rank: self.skipTest("on one rank")
                dist.barrier()

            @unittest.expectedFailure
            def test_expected(self): self.assertEqual(self.rank, 0)

            def test_subtest(self):
                for size in range(3):
                    with self.subTest(size=size):
                        self.assertLess(size + self.rank, 2)

            def test_cleanup_fails(self): self.addCleanup(lambda: 1 / 0)

            def test_raises(self):
                with self.assertRaises(KeyError):
                    dist.barrier()

            def test_logs(self):
                with self.assertLogs("app") as logs:
                    dist.barrier()
                    logging.getLogger("app").warning("%d", self.rank)
                    dist.barrier()
                self.assertEqual(logs.output, [f"WARNING:app:{self.rank}"])

        def test_logger_is_as_before():
            logger = logging.getLogger("app")
            assert (logger.handlers, logger.level, logger.propagate) == ([], 0, True)
    """)
    result.assert_outcomes(skipped=2, xfailed=1, failed=3, passed=2)
    result.stdout.fnmatch_lines(["E*ZeroDivisionError*", "E*KeyError not raised", "E*in subtest size=2"])


def test_a_case_that_makes_its_own_group(suite):
    suite.run("""
        @pytest.mark.world(2)
        class Case(unittest.TestCase):
            def setUp(self): dist.init_process_group("nccl", rank=self.rank, world_size=self.world_size)
            def tearDown(self): dist.destroy_process_group()

            def test_it(self):
                dist.barrier()
                self.assertEqual(dist.get_backend(), "nccl")
    """).assert_outcomes(passed=1)


def test_a_case_that_wraps_its_methods_as_torchs_does(suite):
    suite.run("""
        @pytest.mark.world(2)
        class Case(unittest.TestCase):
            def __init__(self, name):
                super().__init__(name)
                if method := getattr(self, name, None):
                    setattr(self, name, lambda: method())

            def test_it(self): self.assertEqual(self.rank, dist.get_rank())
    """).assert_outcomes(passed=1)
