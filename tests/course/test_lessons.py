"""Each lesson, as it is stored and as it runs in a real kernel."""

import json
import re
from pathlib import Path

import pytest
from support.gloo import assert_same, on_gloo_processes

from pgworld.demo.exercises import SOLVED, UNSOLVED
from pgworld.demo.training import train

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS = {int(path.name[:2]): path for path in sorted(FOLDER.glob("[0-9][0-9]-*.ipynb"))}
TOUR, CLINIC = 1, 10


def lessons(numbers):
    return pytest.mark.parametrize("number", numbers, ids=lambda number: LESSONS[number].stem)


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def assert_in_order(course, notebook):
    assert course.blemishes(notebook) == []
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    exercises, solutions = tagged(notebook, "exercise"), tagged(notebook, "solution")
    assert len(exercises) == len(solutions) >= 2
    for cells, verdict in ((exercises, UNSOLVED), (solutions, SOLVED)):
        for cell in cells:
            assert {line.rpartition("] ")[2] for line in course.text_of(cell).splitlines()} == {verdict}
    checks = [[cell.source.splitlines()[-1] for cell in cells] for cells in (exercises, solutions)]
    assert checks[0] == checks[1]


def run(course, number, folder, *more_cells):
    """Returns what `more_cells` printed, after the lesson's own."""
    from nbformat.v4 import new_code_cell

    notebook = course.read(LESSONS[number])
    extra = [new_code_cell(source) for source in more_cells]
    notebook.cells += extra
    assert_in_order(course, course.execute(notebook, folder))
    assert not list(folder.iterdir())
    return [course.text_of(cell) for cell in extra]


def test_the_readme_lists_all_eleven():
    assert list(LESSONS) == list(range(1, 12))
    listed = re.findall(r"\]\((.+?\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed == [path.name for path in LESSONS.values()]


@lessons(LESSONS)
def test_a_lesson_is_stored_with_clean_outputs(course, number):
    notebook = course.read(LESSONS[number])
    assert_in_order(course, notebook)
    assert not any("execution" in cell.metadata for cell in notebook.cells)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\((?!https:)(.+?)\)", prose)
    assert all((FOLDER / link).exists() for link in links)
    assert number + 1 not in LESSONS or LESSONS[number + 1].name in links


@lessons([number for number in LESSONS if number not in (TOUR, CLINIC)])
def test_a_lesson_runs(course, number, tmp_path):
    run(course, number, tmp_path)


def test_the_tour_runs_and_has_the_losses_of_gloo_processes(course, tmp_path):
    report = """
import json
assert world.options == pgworld.Options(4)
assert {call.group for call in world.trace} == {"default", "mesh_dp", "mesh_tp"}
print(json.dumps([result.losses for result in world["result"]]))"""
    losses = json.loads(*run(course, TOUR, tmp_path, report))
    assert len(losses) == 4 and len(losses[0]) >= 50
    assert_same(losses, [result.losses for result in on_gloo_processes(train, None, len(losses[0]), 0)])


def test_the_clinic_runs_and_its_exercises_have_their_faults(course, tmp_path):
    exercises = tagged(course.read(LESSONS[CLINIC]), "exercise")
    faults = ["MismatchError", "MismatchError", "AssertionError"]
    cells = [
        cell.source.replace("%%ranks", f"%%raises {fault}").replace("raise NotImplementedError", "")
        for cell, fault in zip(exercises, faults, strict=True)
    ]
    reports = run(course, CLINIC, tmp_path, *cells)
    assert [report.partition(":")[0] for report in reports] == faults


def test_what_must_not_be_stored_is_found(course):
    from nbformat import v4

    outputs = [
        v4.new_output("stream", name="stdout", text="saved to /home/ada/run, 3 GB/s"),
        v4.new_output("stream", name="stderr", text="FutureWarning"),
        v4.new_output("error", ename="KeyError", evalue="", traceback=[]),
    ]
    cell = v4.new_code_cell("#" * course.MOST_BYTES, outputs=outputs, execution_count=1)
    size, *others = course.blemishes(v4.new_notebook(cells=[cell]))
    assert "bytes" in size
    assert others == ["cell 1: the path /home/ada/run,", "cell 1: FutureWarning", "cell 1: KeyError"]
