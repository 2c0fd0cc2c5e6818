"""`pgworld run`: stands in for torchrun on one machine."""

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path

import pgworld
from pgworld.errors import UsageError
from pgworld.failures import RanksNote, exiting_as_a_process, notes_of
from pgworld.flags import add_world_flags, spellings, world_options
from pgworld.rank_sets import format_ranks, group_ranks, read_ranks
from pgworld.shell.prefixing import PrefixedOutput
from pgworld.shell.torchrun_flags import add_torchrun_flags, check_torchrun_flags, count_ranks
from pgworld.source import Origin, origin_of

_MOST_TRACEBACKS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "torchrun's other flags, such as --standalone, are accepted if they mean nothing on one machine."
    )
    add = parser.add_argument
    add(
        *spellings("nproc-per-node"),
        "--nproc",
        "-n",
        dest="nproc",
        default="1",
        metavar="N",
        help="ranks (default 1)",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add(*spellings("local-ranks-filter"), dest="shown", metavar="LIST", help="show only these ranks' output")
    add_world_flags(parser)
    add_torchrun_flags(parser)
    add("script", metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENTS", help="passed to the script")


def main(arguments: argparse.Namespace) -> int:
    variables = check_torchrun_flags(arguments)
    if not arguments.module:
        try:
            _check_script(Path(arguments.script))
        except SyntaxError as error:
            sys.stderr.writelines(traceback.format_exception_only(error))
            return 1
    size = count_ranks(arguments.nproc)
    world = pgworld.World(size, **world_options(arguments))
    try:
        world.output = output = PrefixedOutput(set(read_ranks(arguments.shown or "all", size)))
        try:
            world.run(_run_as_main, arguments.script, arguments.module, arguments.arguments, variables)
        except (Exception, SystemExit) as error:
            output.finish()
            return _report(error, world.failures)
    finally:
        world.close()
    output.finish()
    return 0


def _check_script(path: Path) -> None:
    """Before any rank starts, so that the answer comes at once and only once."""
    script = path / "__main__.py" if path.is_dir() else path
    try:
        source = script.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot open the script {script}: {error.strerror}") from None
    if script.suffix not in (".pyc", ".pyz", ".zip"):
        try:
            compile(source, str(script), "exec", dont_inherit=True)
        except ValueError as error:
            raise UsageError(f"{script} is not a Python script in UTF-8: {error}") from None


def _run_as_main(script: str, module: bool, arguments: list[str], variables: dict[str, str]) -> None:
    os.environ.update(variables)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(script)))
    with exiting_as_a_process():
        if module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")


def _report(error: BaseException, failures: dict[int, BaseException]) -> int:
    if isinstance(error, SystemExit):
        alike = [rank for rank, other in failures.items() if getattr(other, "code", None) == error.code]
        reason = f"code {error.code}" if isinstance(error.code, int) else f"the message: {error.code}"
        print(f"pgworld: {format_ranks(alike)} exited with {reason}", file=sys.stderr)
        return error.code if isinstance(error.code, int) else 1
    # One traceback for each place that failed, however many ranks failed there.
    distinct = group_ranks(failures.items(), lambda failure: (type(failure), *map(str, _frames(failure))))
    shown = distinct[:_MOST_TRACEBACKS]
    if all(type(failure) is not type(error) for _, failure in shown):
        shown.insert(0, ([], error))
    for ranks, failure in shown:
        if not _frames(failure):  # The script never started, and how runpy found that out is of no interest.
            failure.__cause__ = failure.__context__ = None
        described = traceback.TracebackException.from_exception(failure)
        described.stack = traceback.StackSummary.from_list(_frames(failure))
        notes = notes_of(failure, without=RanksNote)
        described.__notes__ = [*notes, f"raised on {format_ranks(ranks)}"] if ranks else notes
        sys.stderr.writelines(described.format())
    return 1


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """From the script inwards. pgworld's own errors say all there is to say about torch's frames."""
    hidden = (Origin.PGWORLD, Origin.FRAMEWORK) if isinstance(error, pgworld.Error) else (Origin.PGWORLD,)
    frames = traceback.extract_tb(error.__traceback__)
    return [
        frame for frame in frames if "runpy" not in frame.filename and origin_of(frame.filename) not in hidden
    ]
