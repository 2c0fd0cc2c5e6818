"""Run lessons in a fresh kernel each, and store their outputs: `python notebooks/refresh.py [3 7 ...]`."""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat import NotebookNode

LESSONS = sorted(Path(__file__).resolve().parent.glob("[0-9][0-9]-*.ipynb"))
MOST_BYTES = 300_000
_CELL_SECONDS = 300
_METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
_PATH = re.compile(r"(?<![\w.:/<])/(?:home|Users|root|tmp|var|usr|opt|work)/\S+|\S*site-packages\S*")


def read(lesson: Path) -> NotebookNode:
    return nbformat.read(lesson, as_version=4)


def execute(notebook: NotebookNode, folder: str | Path) -> NotebookNode:
    """Run the cells in `folder`, with this interpreter, and keep only what a reader needs."""
    # Without folders to search, "python3" means this interpreter and never a kernel that the user installed.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, timeout=_CELL_SECONDS, record_timing=False)
    client.extra_arguments = ["--log-level=ERROR", "--HistoryManager.enabled=False"]
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with tempfile.TemporaryDirectory() as profile:
        client.execute(cwd=str(folder), env=environment | {"IPYTHONDIR": profile}, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(_METADATA)
    for cell in notebook.cells:
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if cell.metadata.get("tags") else {})
        if cell.cell_type == "code":
            cell.outputs = _joined(cell.outputs)
    return notebook


def _joined(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Where a stream breaks into messages depends on timing, which would make needless differences."""
    kept: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        elif output.get("data") != {}:
            kept.append(output)
    return kept


def text_of(cell: NotebookNode) -> str:
    return "".join(
        output.get("text") or output.get("data", {}).get("text/plain", "")
        for output in cell.get("outputs", ())
    )


def blemishes(notebook: NotebookNode) -> list[str]:
    """What should not be stored: bulk, errors, warnings and paths of the machine."""
    size = len(nbformat.writes(notebook).encode())
    found = [f"{size:,} bytes, over {MOST_BYTES:,}"] * (size > MOST_BYTES)
    for cell in notebook.cells:
        problems = [f"the path {path}" for path in _PATH.findall(text_of(cell))]
        for output in cell.get("outputs", ()):
            if output.output_type == "error" or output.get("name") == "stderr":
                problems.append(output.get("text") or output.ename)
        found += [f"cell {cell.execution_count}: {problem}" for problem in problems]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    numbered = {int(lesson.name[:2]): lesson for lesson in LESSONS}
    parser.add_argument("numbers", nargs="*", type=int, help="the lessons to run; all by default")
    numbers = parser.parse_args().numbers or list(numbered)
    if unknown := set(numbers) - set(numbered):
        parser.error(f"there is no lesson {min(unknown)}; the last is {max(numbered)}")
    blemished = False
    for lesson in map(numbered.__getitem__, numbers):
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            notebook = execute(read(lesson), folder)
        nbformat.write(notebook, lesson)
        print(f"{lesson.name}: {time.perf_counter() - started:.0f} s, {lesson.stat().st_size // 1000} KB")
        for blemish in blemishes(notebook):
            print(f"  {blemish}")
            blemished = True
    return int(blemished)


if __name__ == "__main__":
    sys.exit(main())
