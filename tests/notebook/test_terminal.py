"""IPython on a pseudo-terminal, with its ordinary prompt."""

import os
import sys

import pytest


@pytest.fixture
def terminal(tmp_path):
    import pexpect

    env = os.environ | {"IPYTHONDIR": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-m", "IPython", "--no-banner", "--colors=nocolor", "--no-confirm-exit"]
    with pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8", timeout=120) as child:
        yield child


def test_a_session(terminal):
    from support.kernel import HOLD_OUTPUT

    numbers = iter(range(1, 100))

    def enter(cell, *expected):
        terminal.expect(rf"In \[(\x1b\[[\d;]*m)*{next(numbers)}(\x1b\[[\d;]*m)*\]")
        terminal.send(f"\x1b[200~{cell}\x1b[201~\x1b\r")  # Pasted, then run.
        for text in expected:
            terminal.expect_exact(text)

    enter("%load_ext pgworld")
    enter(HOLD_OUTPUT)
    enter("%world 4", "A world of 4 ranks")
    enter(
        "%%ranks\nx = torch.ones(1); dist.all_reduce(x); print(x); display([rank // 2])\nrank > 0",
        *(
            "[ranks 0-3] tensor([4.])",
            "[ranks 0-1] [0]",
            "[ranks 2-3] [1]",
            "rank 0:    False",
            "ranks 1-3: True",
        ),
    )
    enter("%%ranks 1\ninput('word? ').upper()", "[rank 1] word? ")
    terminal.sendline("yes")
    terminal.expect_exact("rank 1: 'YES'")

    enter("%%ranks\ninput('wait')", "[rank 0] wait")
    terminal.sendintr()
    terminal.expect_exact("KeyboardInterrupt")
    enter(
        "%%ranks\nfrom tqdm import tqdm\nfor _ in tqdm(range(2), 'bar'):\n    while 1: dist.barrier()",
        "[ranks 0-3] bar:",
    )
    terminal.sendintr()
    terminal.expect_exact("KeyboardInterrupt")

    enter("%autoranks", "cells run on ranks 0-3")
    enter("1 / (rank - 2)", "ZeroDivisionError", "raised on rank 2")
    enter("%debug", "On rank 2", "ipdb>")
    terminal.send("p rank * 1111\r")
    terminal.expect_exact("2222")
    terminal.expect_exact("ipdb>")
    terminal.send("q\r")
    enter("exit")
    terminal.read()
    assert terminal.wait() == 0
