"""The same magics, with ranks that are processes."""

import pytest


@pytest.fixture(scope="module")
def processes():
    from support.kernel import Kernel

    with Kernel() as kernel:
        kernel.run("%load_ext pgworld\nimport os, sys, time\n%world 2 --host processes")
        assert kernel.run("len({os.getpid(), *world.run(os.getpid)})").value == "3"
        kernel.hold_output()
        yield kernel
        kernel.run("%world stop")
        assert not kernel.strays


def test_output_and_results(processes):
    cell = processes.run(
        "%%ranks\nx = torch.ones(2, 1); dist.all_reduce(x)\nprint(x, '\\0'); print('oh', file=sys.stderr)\n"
        "display({'shown': 1}); print('end', end='')\nrank"
    )
    assert cell.stdout == "[ranks 0-1] tensor([[2.],\n[ranks 0-1]         [2.]]) \0\n[ranks 0-1] end\n"
    assert cell.stderr == "[ranks 0-1] oh\n"
    assert cell.displays == [{"text/plain": "[ranks 0-1] {'shown': 1}"}]
    assert cell.value == "rank 0: 0\nrank 1: 1"


def test_a_figure_shows_once(processes):
    cell = processes.run("%%ranks 1\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])")
    assert cell.stdout == "[rank 1]\n" and ["image/png" in data for data in cell.displays] == [True]


def test_magics_and_input(processes):
    processes.run("base = 10")
    cell = processes.run(
        "%%ranks 1\n%time y = base + int(input('n? '))\nsaid = !echo {y}\nsaid[0]", answers=["5"]
    )
    assert (cell.prompts, cell.value) == (["[rank 1] n? "], "rank 1: '15'")


def test_errors(processes):
    cell = processes.attempt("%%ranks\nif rank: 1 / 0")
    assert cell.traceback.endswith("ZeroDivisionError: division by zero\nraised on rank 1")
    assert "----> 2 if rank" in cell.traceback and "pgworld/" not in cell.traceback
    assert "`breakpoint()`" in processes.run("%debug").stdout


def test_an_interrupt_at_a_prompt(processes):
    cell = processes.start("%%ranks\nkept = rank; dist.barrier(); input()")
    processes.wait(cell, lambda cell: cell.prompts)
    processes.interrupt()
    assert processes.finish(cell).error == "KeyboardInterrupt"
    assert processes.run("%%ranks\ndist.barrier(); kept").value == "rank 0: 0\nrank 1: 1"
