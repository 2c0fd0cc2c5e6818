import re

import torch
from pgworld_backends.memory import MemoryCommunicator
from support.backends import needs_ucc

import pgworld
from pgworld import doctor


def rows(capsys):
    text = re.sub(r"\n +", " ", capsys.readouterr().out)
    return dict(re.split(r"  +", line, maxsplit=1) for line in text.splitlines() if line)


def test_it_gives_versions_and_says_why_a_backend_is_unavailable(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("UCC_HOME", str(tmp_path))
    assert doctor.main() == 0
    said = rows(capsys)
    assert (said["pgworld"], said["torch"]) == (pgworld.__version__, torch.__version__)
    assert said["memory"] == said["gloo"] == "works: all_reduce on 2 ranks is right"
    assert "not real" in said["fake"]
    assert said["ucc"].startswith("unavailable") and "conda-forge" in said["ucc"]
    assert said["nccl"].startswith("works" if torch.cuda.is_available() else "unavailable: NCCL needs a GPU")


@needs_ucc
def test_a_wrong_sum_is_a_broken_backend(capsys, monkeypatch):
    monkeypatch.setattr(MemoryCommunicator, "all_reduce", lambda *_: None)
    assert doctor.main() == 1
    said = rows(capsys)
    assert said["memory"].startswith("BROKEN") and "wrong values" in said["memory"]
    assert re.fullmatch(r"works: .*; UCC 1\.\d+.*", said["ucc"])
