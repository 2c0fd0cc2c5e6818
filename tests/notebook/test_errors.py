import pytest

FAILING = """%%ranks
mine = f"global of {rank}"
def check(value):
    if value == 2:
        raise KeyError("odd one")
    if value:
        raise ValueError("common")
check(rank)"""


def test_one_clean_traceback_for_each_distinct_failure(each_kernel):
    cell = each_kernel.attempt(FAILING)
    text = cell.traceback
    assert cell.error == "ValueError" and len(cell.contents("error")) == 1
    assert text.count("Traceback (most recent call last)") == 2
    assert text.count("ValueError: common\nraised on ranks 1,3") == 1
    assert text.count("KeyError: 'odd one'\nraised on rank 2") == 1
    assert "----> 8 check(rank)" in text
    assert "pgworld/" not in text and "run_cell_magic" not in text and "threading" not in text


def test_one_line_failing_with_64_messages_is_one_traceback(kernel):
    kernel.run("%world 64")
    text = kernel.attempt("%%ranks\nraise ValueError(rank)").traceback
    assert text.count("Traceback") == 1 and len(text.splitlines()) < 25
    assert "rank 1 raised ValueError: 1" in text and "ranks 9-63 failed too" in text


def test_causes_and_the_users_notes_are_kept(kernel):
    text = kernel.attempt(
        "%%ranks 1\ntry: 1 / 0\nexcept Exception as cause:\n"
        "    error = OSError('outer'); error.add_note('a ' + 'note'); raise error from cause"
    ).traceback
    assert "ZeroDivisionError" in text and text.endswith("OSError: outer\na note\nraised on rank 1")
    assert kernel.run("%tb").traceback == text


@pytest.mark.parametrize("code", ["x = = 1", "if x:\n    x\n  y", "return", "x = '''"])
def test_a_syntax_error_is_reported_once_with_the_editors_line(kernel, code):
    cell = kernel.attempt(f"%%ranks\n\n{code}")
    assert cell.traceback.count(f"{cell.error}:") == 1 and "rank" not in cell.traceback
    assert f"line {3 + code.count(chr(10))}" in cell.traceback


def test_debug_opens_the_failing_ranks_frame(each_kernel):
    each_kernel.attempt(FAILING)
    cell = each_kernel.run("%debug", answers=["p value, mine, dist.get_rank()", "q"])
    assert "(1, 'global of 1', 1)" in cell.stdout
    assert each_kernel.run("sorted(world.failures)").value == "[1, 2, 3]"


def test_debug_opens_the_users_frame_after_a_deadlock(each_kernel):
    cell = each_kernel.attempt("%%ranks\nif rank == 3:\n    dist.barrier()")
    assert cell.error == "DeadlockError" and "distributed_c10d" not in cell.traceback
    assert "answer 3" in each_kernel.run("%debug", answers=["print('answer', rank)", "q"]).stdout


def test_debug_of_a_plain_cell_is_as_ever(kernel):
    kernel.attempt(FAILING)
    kernel.attempt("mine = 'the notebook'; 1 / 0")
    assert "'the notebook'\n" in kernel.run("%debug", answers=["p mine", "q"]).stdout


def test_pdb_and_breakpoint(kernel):
    cell = kernel.run(
        "%%ranks\nif rank == 2:\n    import pdb; pdb.set_trace()\n    pass", answers=["p rank * 7", "c"]
    )
    assert "[rank 2] 14\n" in cell.stdout
    kernel.run("%pdb on")
    try:
        assert "global of 1" in kernel.attempt(FAILING, answers=["p mine", "q"]).stdout
    finally:
        kernel.run("%pdb off")


def test_input(each_kernel):
    cell = each_kernel.run(
        "%%ranks 0,2\nimport getpass\ninput('name? ') + getpass.getpass('word? ')", answers="abcd"
    )
    assert cell.prompts == ["[rank 0] name? ", "[rank 0] word? ", "[rank 2] name? ", "[rank 2] word? "]
    assert cell.value == "rank 0: 'ab'\nrank 2: 'cd'"


@pytest.mark.parametrize(
    "activity",
    [
        "while True: pass",
        "time.sleep(1000)",
        "dist.barrier() if rank else time.sleep(1000)",
        "while True: dist.barrier()",
        "input()",
    ],
)
def test_an_interrupt_stops_every_rank_and_keeps_variables_and_groups(each_kernel, activity):
    kernel = each_kernel
    kernel.run("%%ranks\npair, _ = dist.new_subgroups(2)\nx = torch.ones(1)")
    cell = kernel.start(f"%%ranks\nprint('started'); dist.barrier()\n{activity}")
    kernel.wait(cell, lambda cell: cell.prompts if activity == "input()" else cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    assert "pgworld/" not in cell.traceback
    assert kernel.run("%%ranks\ndist.all_reduce(x, group=pair)\nx.item()").value == "ranks 0-3: 2.0"


def test_an_error_from_a_plain_cells_run_is_as_clean(kernel):
    kernel.run("%%ranks\nshare = rank")
    text = kernel.attempt("def work():\n    return 1 / (share - 3)\nworld.run(work)").traceback
    assert "----> 3 world.run(work)" in text and "----> 2" in text and "pgworld/" not in text
    assert "share 3" in kernel.run("%debug", answers=["print('share', share)", "q"]).stdout


def test_debug_after_an_interrupt_opens_a_rank_that_was_still_running(kernel):
    kernel.release_output()
    cell = kernel.start("%%ranks\nif rank == 2:\n    print('asleep'); time.sleep(1000)")
    kernel.wait(cell, lambda cell: cell.stdout)
    kernel.interrupt()
    kernel.finish(cell)
    assert kernel.run("%debug", answers=["q"]).stdout.startswith("On rank 2:")


def test_exception_groups_differ_by_their_members(kernel):
    text = kernel.attempt("%%ranks\nraise ExceptionGroup('many', [ValueError(rank // 2)])").traceback
    assert "raised on ranks 0-1\nranks 2-3 raised ExceptionGroup('many', [ValueError(1)])" in text


def test_bars_work_after_an_interrupt_in_the_middle_of_drawing_one(kernel):
    kernel.run(
        "from tqdm import tqdm\nclass Slow(tqdm):\n    def __str__(self):\n"
        "        while self.n:\n            print('drawing'); time.sleep(1000)\n        return 'bar'"
    )
    cell = kernel.start(
        "%%ranks 0\nbar = Slow(disable=False); bar.n = 1\ntry: bar.refresh()\nfinally: bar.n = 0"
    )
    kernel.wait(cell, lambda cell: cell.stdout)
    kernel.interrupt()
    kernel.finish(cell)
    assert "[ranks 0-3] 100%" in kernel.run("%%ranks\nbar = None\nlist(tqdm(range(2)))").stderr
