"""`pgworld doctor`: what is installed, and which backends work here."""

import platform
import textwrap
from typing import Any

import torch
import torch.distributed as dist

import pgworld
from pgworld.collectives.backend import backend_names, load_backend

_WIDTH = 100
_SECONDS = 60


def _add_ranks(device: str) -> list[float]:
    tensor = torch.full((4,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(tensor)
    return tensor.tolist()


def _examine(name: str, device: str) -> str:
    """Raises if the backend does not work."""
    size = 1 if name == "nccl" and torch.cuda.device_count() == 1 else 2
    options: dict[str, Any] = {"backend": name, "device": device, "timeout": _SECONDS}
    results = pgworld.run(_add_ranks, device, world_size=size, **options)
    if results.real and results != [[size * (size + 1) / 2] * 4] * size:
        raise pgworld.Error(f"all_reduce gave the wrong values: {list(results)}")
    proof = f"all_reduce on {size} rank{'s' * (size > 1)} " + (
        "is right" if results.real else "ran; values are not real"
    )
    return "; ".join(filter(None, (proof, load_backend(name).version())))


def main() -> int:
    """Returns 1 if a backend is broken. One that this machine merely lacks is no failure."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    trials = [(name, name, "cuda" if name == "nccl" else "cpu") for name in backend_names()]
    trials.append(("memory on CUDA", "memory", "cuda"))
    column = max(len(label) for label, _, _ in trials) + 2

    def say(label: str, text: str) -> None:
        lines = textwrap.fill(
            text,
            _WIDTH,
            initial_indent=label.ljust(column),
            subsequent_indent=" " * column,
            break_on_hyphens=False,
            break_long_words=False,
        )
        print(lines, flush=True)

    say("pgworld", pgworld.__version__)
    say("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    say("torch", torch.__version__)
    say("GPUs", f"{', '.join(gpus)} (CUDA {torch.version.cuda})" if gpus else "none")
    print()
    broken = False
    for label, name, device in trials:
        try:
            say(label, f"works: {_examine(name, device)}")
        except pgworld.BackendUnavailableError as error:
            say(label, f"unavailable: {error}")
        except Exception as error:
            broken = True
            say(label, f"BROKEN: {type(error).__name__}: {error}")
    return int(broken)
