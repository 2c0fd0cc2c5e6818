"""`pgworld run` stands in for torchrun."""

import os
import signal
import subprocess
import sys

import pytest

from pgworld.cli import main

SCRIPT = """
import os, pickle, sys
import torch, torch.distributed as dist
import helper

class Note: pass

if __name__ == "__main__":
    dist.init_process_group("nccl")
    total = torch.tensor([int(os.environ["LOCAL_RANK"])])
    dist.all_reduce(total)
    print("sum", total.item(), end=" ")
    dist.barrier()
    print(helper.RANK, sys.argv[1:], type(pickle.loads(pickle.dumps(Note()))) is Note)
    dist.destroy_process_group()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helper.py").write_text("import os\nRANK = os.environ['RANK']\n")

    def run(*flags, script=SCRIPT, target=("train.py",)):
        (tmp_path / "train.py").write_bytes(script if isinstance(script, bytes) else script.encode())
        return main(["run", *flags, *target]), *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ["--nproc-per-node", "3"],
        ["--standalone", "--nproc_per_node=3", "--nnodes=1", "--rdzv_backend", "c10d", "--tee", "3"],
        ["--nproc-per-node", "3", "--backend", "gloo", "--schedule", "4", "--strict"],
        ["--nproc-per-node", "3", "--host", "processes"],
    ],
)
def test_a_script_runs_on_every_rank(run, flags):
    script = SCRIPT.replace("nccl", "gloo") if "--host" in flags else SCRIPT
    code, out, _ = run(*flags, script=script, target=["train.py", "--seed", "7", "-m", "a b"])
    assert code == 0
    assert sorted(out.splitlines()) == [
        f"[rank{r}]: sum 3 {r} ['--seed', '7', '-m', 'a b'] True" for r in range(3)
    ]


def test_a_module_with_filtered_output(run):
    code, out, _ = run("--nproc-per-node=4", "--local-ranks-filter", "1,3", "-m", target=["train"])
    assert (code, out) == (0, "[rank1]: sum 6 1 [] True\n[rank3]: sum 6 3 [] True\n")


def test_a_script_saved_on_windows(run):
    assert run(script=b"\xef\xbb\xbfprint('caf\xc3\xa9')\r\nprint(2, end='')\r\n")[:2] == (
        0,
        "[rank0]: café\n[rank0]: 2\n",
    )


def test_flags_set_torchruns_variables(run):
    script = (
        "import os; print(*map(os.getenv, ['MASTER_PORT', 'ROLE_NAME', 'GROUP_RANK', 'LOCAL_WORLD_SIZE']))"
    )
    assert run("--master_port", "1234", "--role", "actor", script=script)[1] == "[rank0]: 1234 actor 0 1\n"


def test_what_runs_at_exit_is_prefixed_too(run):
    assert (
        run("-n2", script="import atexit; atexit.register(print, 'bye')")[1] == "[rank0]: bye\n[rank1]: bye\n"
    )


@pytest.mark.parametrize(
    ("argument", "code", "said"),
    [("0", 0, ""), ("7", 7, "rank 1 exited with code 7"), ("'no data'", 1, "no data")],
)
def test_exit_codes(run, argument, code, said):
    result = run("-n2", script=f"import os, sys\nif os.environ['RANK'] == '1': sys.exit({argument})")
    assert result[0] == code and said in result[2]


@pytest.mark.parametrize(
    ("flags", "script", "code", "message"),
    [
        ([], "def f(:\n", 1, "SyntaxError"),
        ([], "e = KeyError()\ne.add_note('I raised it')\nraise e", 1, "I raised it\nraised on ranks 0-3"),
        ([], "1 / 0", 1, "ZeroDivisionError: division by zero\nraised on ranks 0-3"),
        (
            [],
            "import torch.distributed as d\nd.init_process_group(world_size=8)",
            1,
            "was given world_size=8",
        ),
        ([], "import torch.distributed as d\nd.init_process_group(rank=9)", 1, "was given rank=9"),
        (
            [],
            "import torch.distributed as d\nd.get_rank() or d.barrier()",
            1,
            "train.py:2  d.get_rank() or d.barrier()",
        ),
        (["--nnodes", "2"], "", 2, "uses one machine"),
        (["--max_restarts=3"], "", 2, "does not restart"),
        (["--no-python"], "", 2, "only Python"),
        (["--log-dir", "logs"], "", 2, "no log files"),
        (["--nproc-per-node", "many"], "", 2, "takes a number"),
        (["--local-ranks-filter", "9"], "", 2, "no rank 9"),
        (["--backend", "mpi"], "", 2, "the backends are"),
        (["-m"], "", 1, "train.py"),
    ],
)
def test_one_clear_message(run, flags, script, code, message):
    result = run("--nproc-per-node", "4", *flags, script=script)
    assert result[0] == code and message in result[2]
    assert result[2].count("Traceback") <= 1 and "pgworld/" not in result[2]
    assert flags == ["-m"] or result[2].count(message) == 1


def test_a_missing_script(run):
    assert run(target=["absent.py"])[::2] == (
        2,
        "pgworld: error: cannot open the script absent.py: No such file or directory\n",
    )


def test_ctrl_c(tmp_path):
    (tmp_path / "spin.py").write_text("print('going')\nwhile True: pass\n")
    command = [sys.executable, "-m", "pgworld", "run", "-n2", tmp_path / "spin.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["[rank0]: going\n", "[rank1]: going\n"]
        os.kill(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[1] == "pgworld: interrupted\n"
    assert process.returncode == 130


def test_help_and_import_leave_torch_alone():
    program = "import sys, pgworld.cli as c\ntry: c.main(['run', '--help'])\n"
    program += "finally: assert 'torch' not in sys.modules"
    assert "--nproc-per-node" in subprocess.check_output([sys.executable, "-c", program], text=True)
