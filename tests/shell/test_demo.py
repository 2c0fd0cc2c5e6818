"""`pgworld demo`, and the package as users install it."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from pgworld.cli import main
from pgworld.demo.text import load_text

ROOT = Path(__file__).parents[2]
TEXT = "Über den Fluß,\nund zurück.\n" * 30


def losses_in(output):
    return tuple(map(float, re.search(r"loss: (\S+) at first, (\S+) after", output).groups()))


def test_it_learns_the_users_text(tmp_path, capfd):
    (tmp_path / "poem.txt").write_text(TEXT, encoding="utf-8")
    assert main(["demo", str(tmp_path / "poem.txt"), "--steps", "30"]) == 0
    out, err = capfd.readouterr()
    first, last = losses_in(out)
    assert last < first / 5 and "zurück" in out.partition("sample:")[2] and "30/30" in err


def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert load_text(tmp_path / "windows.txt") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"short", "too short"), (TEXT.encode("utf-16"), "not UTF-8")],
)
def test_unusable_text_is_refused(content, message, tmp_path, capfd):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert main(["demo", str(tmp_path / "text")]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    def run(*command, cwd=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    project, uv = tmp_path / "project", (sys.executable, "-m", "uv", "--quiet")
    for name in ("pgworld", "backends"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qm", "t"],
        ):
            run("git", *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, "environment")
    run(*uv, "pip", "install", "--python", "environment", "--no-deps", requirement)
    shutil.rmtree(project)
    # Lends torch. That folder's own .pth files, which lead to the checkout, are not read.
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    (packages / "lent.pth").write_text(site.getsitepackages()[0])
    first, last = losses_in(run(tmp_path / "environment/bin/pgworld", "demo", "--steps", "8"))
    assert last < first
