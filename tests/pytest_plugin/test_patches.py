import pytest

HELPER = """
    import dataclasses

    LIMIT = 1
    TABLE = {"key": "original"}

    def answer(): return "original"

    class Base:
        def method(self): return "original"

    class Child(Base): pass

    class Guarded:
        __slots__ = ("_value", "slot")
        value = property(lambda self: self._value, lambda self, value: setattr(self, "_value", value))

    def snapshot():
        return LIMIT, dict(TABLE), answer(), Child().method(), dict(vars(Child)), sorted(globals())
"""
UNCHANGED = """
    import helper, json, threading

    def state():
        return helper.snapshot(), os.getcwd(), sys.argv[:], sys.path[:], json.dumps, os.environ.get("NAME")

    @pytest.fixture(autouse=True)
    def unchanged():
        before = state()
        yield
        assert state() == before
"""


@pytest.fixture(autouse=True)
def helper(suite):
    suite.pytester.makepyfile(helper=HELPER)


@pytest.mark.parametrize("schedules", [[], ["--world-schedules=4"]])
def test_each_rank_has_its_own_monkeypatches(suite, schedules):
    source = f"""{UNCHANGED}
    pytestmark = pytest.mark.world(3)

    def test_every_rank(rank, monkeypatch, tmp_path):
        (folder := tmp_path / str(rank)).mkdir()
        monkeypatch.setattr(helper, "LIMIT", rank)
        monkeypatch.setattr("json.dumps", lambda: rank)
        monkeypatch.setattr(helper.Child, "method", lambda self: rank)
        monkeypatch.setattr(helper, "NEW", rank, raising=False)
        monkeypatch.setattr(sys, "argv", [rank])
        monkeypatch.setitem(helper.TABLE, "key", rank)
        monkeypatch.setenv("NAME", str(rank))
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        dist.barrier()
        seen = helper.LIMIT, json.dumps(), helper.Child().method(), helper.NEW, *sys.argv, helper.TABLE["key"]
        assert seen == (rank,) * 6
        assert (os.environ["NAME"], os.getcwd(), sys.path[0]) == (str(rank), str(folder), str(folder))

    def test_one_rank(rank, monkeypatch):
        if rank == 1:
            monkeypatch.setattr(helper, "answer", lambda: "patched")
        dist.barrier()
        assert helper.answer() == ("patched" if rank == 1 else "original")

    def test_deleting_and_undoing(rank, monkeypatch):
        monkeypatch.delattr(json, "dumps")
        monkeypatch.delitem(helper.TABLE, "key")
        monkeypatch.delenv("RANK")
        if rank:
            monkeypatch.undo()
        dist.barrier()
        assert hasattr(json, "dumps") == ("key" in helper.TABLE) == ("RANK" in os.environ) == bool(rank)

    def test_context(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json, "dumps", rank)
            dist.barrier()
            assert json.dumps == rank

    @pytest.fixture
    def patched(monkeypatch):
        monkeypatch.setattr(helper, "LIMIT", 9)
        monkeypatch.setenv("NAME", "from the fixture")

    def test_from_a_fixture(patched, monkeypatch):
        assert (helper.LIMIT, os.environ["NAME"]) == (9, "from the fixture")
        monkeypatch.setattr(helper, "LIMIT", 10)

    @pytest.mark.xfail(raises=pgworld.DeadlockError, strict=True)
    def test_hang(rank, monkeypatch):
        monkeypatch.setattr(json, "dumps", rank)
        rank and dist.barrier()

    def test_mistakes_are_pytests_to_report(monkeypatch):
        with pytest.raises(AttributeError, match="missing"):
            monkeypatch.setattr(helper, "missing", 1)
        with pytest.raises(TypeError, match="immutable type"):
            monkeypatch.setattr(int, "real", 1)
        dist.barrier()
    """
    suite.run(source, *schedules).assert_outcomes(passed=6, xfailed=1)


def test_each_rank_has_its_own_mocks(suite):
    suite.run(f"""{UNCHANGED}
    pytestmark = pytest.mark.world(3)

    @mock.patch("json.dumps")
    @mock.patch.dict(os.environ, NAME="patched")
    def test_decorator(dumps, rank):
        json.dumps(rank)
        dist.barrier()
        json.dumps.assert_called_once_with(rank)
        assert dumps is json.dumps and os.environ["NAME"] == "patched"

    def test_block(rank):
        method = mock.patch.object(helper.Child, "method", lambda self: rank)
        with method, mock.patch.dict(helper.TABLE, key=rank):
            dist.barrier()
            assert helper.Child().method() == helper.TABLE["key"] == rank

    def test_spy_on_a_collective(rank):
        with mock.patch.object(dist, "barrier", wraps=dist.barrier) as spy:
            dist.barrier()
        assert spy.call_count == 1

    def test_never_stopped(rank):
        mock.patch("json.dumps", rank).start()
        if rank == 1:
            mock.patch.stopall()
        dist.barrier()
        assert callable(json.dumps) if rank == 1 else json.dumps == rank
    """).assert_outcomes(passed=4)


def test_a_patched_property_is_put_back(suite):
    suite.run("""
        import helper

        @pytest.fixture(scope="module")
        def guarded():
            thing = helper.Guarded()
            thing.value = thing.slot = "original"
            return thing

        @pytest.mark.world(3)
        def test_patch(guarded, monkeypatch, rank):
            monkeypatch.setattr(guarded, "value", "patched")
            monkeypatch.setattr(guarded, "slot", rank)
            dist.barrier()
            assert (guarded.value, guarded.slot) == ("patched", rank)

        def test_after(guarded): assert (guarded.value, guarded.slot) == ("original", "original")
    """).assert_outcomes(passed=2)
