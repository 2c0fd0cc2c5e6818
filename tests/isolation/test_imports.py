"""The user's modules are imported once for each rank."""

import importlib.util
import os
import sys

import pytest
import torch.distributed as dist

import pgworld

RANK_AT_IMPORT = (
    "import torch.distributed as dist\nRANK = dist.get_rank() if dist.is_initialized() else None\n"
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(path, text, folder="project"):
        file = tmp_path / folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_a_package_that_communicates_on_import(write):
    write("trainer/__init__.py", "from . import setup\n")
    write("trainer/setup.py", RANK_AT_IMPORT + "dist.barrier()\nclass Note: pass\n")

    def main():
        import trainer

        notes = [None] * 3
        dist.all_gather_object(notes, trainer.setup.Note())
        return trainer.setup.RANK, all(isinstance(note, trainer.setup.Note) for note in notes)

    assert pgworld.run(main, world_size=3) == [(0, True), (1, True), (2, True)]
    assert "trainer" not in sys.modules


def test_a_new_submodule_of_a_package_that_the_caller_imported(write):
    write("outer/__init__.py", "")
    write("outer/inner.py", RANK_AT_IMPORT)
    outer = importlib.import_module("outer")

    def main():
        importlib.import_module("outer.inner")
        dist.barrier()
        return outer.inner.RANK

    assert pgworld.run(main, world_size=2) == [0, 1]
    assert not hasattr(outer, "inner")


def test_a_ranks_module_that_uses_one_of_the_callers(write):
    write("settings.py", "value = None\ndef remember(new):\n    global value\n    value = new\n")
    write(
        "client.py",
        RANK_AT_IMPORT + "import settings\nsettings.remember(RANK)\nread = lambda: settings.value\n",
    )
    settings = importlib.import_module("settings")

    def main():
        client = importlib.import_module("client")
        dist.barrier()
        return client.read()

    assert pgworld.run(main, world_size=2) == [0, 1]
    assert settings.value is None


@pytest.mark.parametrize(("private", "expected"), [((), [None, None]), (["vendored"], [0, 1])])
def test_installed_packages_are_shared_unless_named(write, private, expected):
    write("vendored/__init__.py", "from vendored.core import RANK\n", "site-packages")
    write("vendored/core.py", RANK_AT_IMPORT, "site-packages")
    callers = importlib.import_module("vendored")
    assert (
        pgworld.run(lambda: importlib.import_module("vendored").RANK, world_size=2, private_modules=private)
        == expected
    )
    assert sys.modules["vendored"] is callers


def test_what_an_installed_package_does_on_import_happens_to_every_rank(write):
    write(
        "meddler.py", "import os, random\nos.environ['MEDDLED'] = 'yes'\nrandom.random()\n", "site-packages"
    )

    def main():
        import random

        random.seed(0)
        importlib.import_module("meddler")
        return os.environ["MEDDLED"], random.random()

    assert len(set(pgworld.run(main, world_size=3))) == 1
    assert "MEDDLED" not in os.environ


def test_a_missing_module_is_reported_as_usual():
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        pgworld.run(importlib.import_module, "no_such_package.part", world_size=2)


WAYS_TO_A_MODULE = {
    "closure": lambda module, name: lambda: module,
    "import_module": lambda module, name: None,
    "sys.modules": lambda module, name: lambda: sys.modules["config"],
}


@pytest.mark.parametrize("way", WAYS_TO_A_MODULE)
def test_attributes_of_the_callers_module_however_it_is_reached(write, way):
    write("config.py", "old = None\nseen = []\n")
    module = importlib.import_module("config")
    get, name = WAYS_TO_A_MODULE[way](module, "config"), "config"

    def main():
        config, rank = importlib.import_module(name) if way == "import_module" else get(), dist.get_rank()
        config.old = config.new = rank
        config.seen.append(rank)
        setattr(config, "by_name", rank)  # noqa: B010
        dist.barrier()
        return config.old, config.new, config.seen, config.by_name

    assert pgworld.run(main, world_size=2) == [(0, 0, [0], 0), (1, 1, [1], 1)]
    assert (module.old, module.seen, hasattr(module, "new")) == (None, [], False)


@pytest.mark.torch_facing
def test_an_installed_module_keeps_no_ranks_default_group(write):
    text = """if True:
        import torch.distributed as dist
        def rank(group=dist.group.WORLD): return dist.get_rank(group)
        class Scaler:
            def __init__(self, group=dist.GroupMember.WORLD): self.rank = dist.get_rank(group)
    """
    write("defaults.py", text, "site-packages")

    def main():
        import defaults

        return defaults.rank(), defaults.Scaler().rank, dist.group.WORLD.rank()

    assert pgworld.run(main, world_size=3) == [(rank,) * 3 for rank in range(3)]


def test_a_second_registration_with_an_installed_package_is_explained(write):
    text = "names = set()\ndef add(name):\n    assert name not in names\n    names.add(name)\n"
    write("registry.py", text, "site-packages")
    write("entries.py", "import registry\nregistry.add('mine')\n")

    def main():
        import entries

        return entries.registry.names

    with pytest.raises(AssertionError, match=r"private_modules=\['registry'\]"):
        pgworld.run(main, world_size=2)
    assert pgworld.run(main, world_size=2, private_modules=["registry"]) == [{"mine"}] * 2


def test_a_module_that_is_loaded_from_a_file_by_hand(tmp_path):
    (tmp_path / "settings.py").write_text(RANK_AT_IMPORT)

    def main():
        spec = importlib.util.spec_from_file_location("by_hand", tmp_path / "settings.py")
        sys.modules["by_hand"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        dist.barrier()
        return importlib.import_module("by_hand").RANK

    assert pgworld.run(main, world_size=3) == [0, 1, 2]
    assert "by_hand" not in sys.modules


def test_loguru_is_each_ranks_own(tmp_path):
    def main():
        from loguru import logger

        logger.remove()
        sink = logger.add(tmp_path / str(dist.get_rank()), format="{message}")
        dist.barrier()
        logger.info("rank {}", dist.get_rank())
        logger.remove(sink)

    pgworld.run(main, world_size=2)
    assert [(tmp_path / name).read_text() for name in "01"] == ["rank 0\n", "rank 1\n"]


def test_hydra_starts_on_every_rank(tmp_path):
    (tmp_path / "job.yaml").write_text("shard: -1\n")

    def main():
        import hydra

        with hydra.initialize_config_dir(str(tmp_path), version_base=None):
            dist.barrier()
            return hydra.compose("job", [f"shard={dist.get_rank()}"]).shard

    assert pgworld.run(main, world_size=2) == [0, 1]
