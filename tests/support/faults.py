"""Running a faulty program, and checking what every report must do."""

import inspect

import pytest
import torch
import torch.distributed as dist

import pgworld


def still_works():
    total, pair = torch.ones(1), dist.new_group()
    dist.all_reduce(total)
    dist.all_reduce(total, group=pair)
    return total.item()


def fault_of(program, kind, size=2, **options):
    """The error names each line of `program` that is marked `# here`, and leaves the world usable."""
    with pgworld.World(size, timeout=120, **options) as world:
        with pytest.raises(kind) as caught:
            world.run(program)
        assert world.run(still_works) == [size * size] * size
    error, (lines, first) = caught.value, inspect.getsourcelines(program)
    marked = {first + offset for offset, line in enumerate(lines) if "# here" in line}
    assert marked and marked <= {
        call.line for call in error.calls if call.file == program.__code__.co_filename
    }
    for line in marked:
        assert f".py:{line}  {lines[line - first].strip()[:60]}" in str(error)
    return error
