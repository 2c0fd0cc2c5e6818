"""`pgworld demo`."""

import argparse
import statistics
import textwrap

import pgworld
from pgworld.demo.text import load_text
from pgworld.flags import add_world_flags, world_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text_file", nargs="?", metavar="TEXT_FILE", help="UTF-8 text (default: Python's reference)"
    )
    parser.add_argument("--steps", type=int, default=200, metavar="N", help="training steps (default 200)")
    add_world_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    text = load_text(arguments.text_file)
    if arguments.steps < 1:
        raise pgworld.UsageError(f"--steps must be at least 1, not {arguments.steps}")
    print(f"Training a GPT on {len(text):,} characters of {arguments.text_file or 'the Python reference'}.")
    print("4 ranks on a 2 x 2 mesh: FSDP2 x tensor parallelism.", flush=True)
    from pgworld.demo.training import train

    with pgworld.World(4, **world_options(arguments)) as world:
        losses, sample = world.run(train, text, arguments.steps, progress=True)[0]
    last = statistics.mean(losses[-max(len(losses) // 20, 1) :])
    print(f"loss: {losses[0]:.3f} at first, {last:.3f} after {len(losses)} steps")
    print(f"sample:\n{textwrap.indent(sample, '    ')}")
    return 0
