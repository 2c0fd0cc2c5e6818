import dataclasses
import subprocess
import sys
import types

import pytest
import torch

import pgworld
from pgworld import PerRank


def test_alike_ranks_share_a_row():
    assert repr(PerRank([1, 1, 2, 1])) == "ranks 0-1,3: 1\nrank 2:      2"
    assert repr(PerRank(["a"], ranks=[5])) == "rank 5: 'a'"
    assert repr(PerRank()) == "PerRank([])"


def test_tensors_that_only_print_alike_are_kept_apart():
    first, second = torch.zeros(10_000), torch.zeros(10_000)
    second[5_000] = 1
    assert repr(first) == repr(second)
    assert repr(PerRank([{"w": first}, {"w": second}, {"w": first.clone()}])).startswith("ranks 0,2: ")
    assert repr(PerRank([torch.tensor(float("nan")) for _ in range(2)])) == "ranks 0-1: tensor(nan)"


def test_many_long_values_are_cut_short_and_say_so():
    lines = repr(PerRank([f"a rather long value, number {rank}" for rank in range(64)])).splitlines()
    assert len(lines) == 17 and "ranks 16-63" in lines[-1]
    assert len(repr(PerRank(["x" * 10**6]))) < 30_000


def test_a_repr_that_raises_is_reported_in_place():
    class Broken:
        def __repr__(self):
            raise NameError("no rank here")

        def _repr_html_(self):
            raise NameError("nor here")

    assert "&lt;Broken, whose repr raised NameError: no rank here&gt;" in PerRank([Broken()])._repr_html_()


def test_rich_forms():
    bundled = types.SimpleNamespace(_repr_mimebundle_=lambda **_: ({"text/html": "<u>mine</u>"}, {}))
    drawn = types.SimpleNamespace(_repr_svg_=lambda: "<svg/>")
    page = PerRank([bundled, drawn, "<u>text</u>"], real=False)._repr_html_()
    assert page.count("<u>") == 1 and "data:image/svg+xml;base64,PHN2Zy8+" in page and "not real" in page


def test_importing_needs_no_torch():
    check = (
        "import sys, pgworld; print(pgworld.PerRank([1]), {'torch', 'jinja2', 'IPython'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "rank 0: 1 set()\n"


@dataclasses.dataclass
class Holder:
    value: object


@pytest.mark.torch_facing
def test_nested_values_are_shown_without_waiting():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed import device_mesh, tensor

    def make():
        mesh = device_mesh.init_device_mesh("cpu", (2,))
        pending = functional.all_reduce(torch.ones(1), "sum", mesh)
        partial = tensor.DTensor.from_local(torch.ones(1), mesh, [tensor.Partial()])
        module = torch.nn.Module()
        module.weight, module.extra_repr = torch.nn.Parameter(partial), lambda: f"{pending}"
        return pending, [Holder({"pending": pending}), module, module.state_dict()]

    own_repr = functional.AsyncCollectiveTensor.__repr__
    with pgworld.World(2) as world:
        world["make"] = make
        results = world.exec("made = make(); made")
        for shown in (repr(results), results._repr_html_()):
            assert shown.count("not yet waited for") == 3 and "DTensor(local=tensor([1.])" in shown
        assert [pending.completed for pending, _ in results] == [False, False]
        assert len(world.trace.records) == 2
        assert world.exec("made[0].wait().item()") == [2, 2]
    assert functional.AsyncCollectiveTensor.__repr__ is own_repr
