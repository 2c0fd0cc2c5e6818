"""The `pgworld` command. Nothing here imports torch until a command needs it."""

import argparse
import sys
from collections.abc import Sequence

import pgworld
from pgworld.shell import demo, run

INTERRUPTED = 130


def _doctor(arguments: argparse.Namespace) -> int:
    from pgworld import doctor

    return doctor.main()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pgworld", description="Many ranks of torch.distributed in one process.")
    parser.add_argument("--version", action="version", version=f"pgworld {pgworld.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary, configure, action in (
        ("run", "run a script on several ranks, as torchrun would", run.configure, run.main),
        ("demo", "train a small GPT under FSDP2 and tensor parallelism", demo.configure, demo.main),
        ("doctor", "show versions, and which backends work here", None, _doctor),
    ):
        # Abbreviations would let this parser claim a script's own flags.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(action=action)
        if configure:
            configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.action(arguments)
    except (pgworld.UsageError, pgworld.BackendUnavailableError) as error:
        print(f"pgworld: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("pgworld: interrupted", file=sys.stderr)
        return INTERRUPTED
