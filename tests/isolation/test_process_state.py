"""What a process owns, a rank owns."""

import builtins
import contextlib
import gc
import io
import itertools
import logging
import logging.config
import multiprocessing
import os
import signal
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.nn.attention import SDPBackend, sdpa_kernel

import pgworld
from pgworld.isolation import table
from pgworld.patching import find

pytestmark = pytest.mark.torch_facing
backends = torch.backends


def attribute(holder, name, value):
    return lambda: getattr(holder, name), lambda: setattr(holder, name, value)


STATE = {
    "environment": (lambda: os.getenv("JOB"), lambda: os.environ.update(JOB="one")),
    "child's environment": (lambda: subprocess.getoutput("echo $JOB"), lambda: os.environ.update(JOB="one")),
    "directory": (os.getcwd, lambda: os.chdir("/")),
    "path": (lambda: list(sys.path), lambda: sys.path.append("mine")),
    "arguments": (lambda: list(sys.argv), lambda: sys.argv.append("--mine")),
    "umask": (lambda: subprocess.getoutput("umask"), lambda: os.umask(0o057)),
    "recursion limit": (sys.getrecursionlimit, lambda: sys.setrecursionlimit(4321)),
    "quantized engine": attribute(backends.quantized, "engine", "qnnpack"),
    "reduced precision": attribute(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "debug level": (dist.get_debug_level, lambda: dist.set_debug_level(dist.DebugLevel.INFO)),
    "hub": (torch.hub.get_dir, lambda: torch.hub.set_dir("mine")),
    "sharing strategy": (
        torch.multiprocessing.get_sharing_strategy,
        lambda: torch.multiprocessing.set_sharing_strategy("file_system"),
    ),
    "checkpoint's device": (
        torch.utils.checkpoint.DefaultDeviceType.get_device_type,
        lambda: torch.utils.checkpoint.DefaultDeviceType.set_device_type("meta"),
    ),
    "collector": (gc.isenabled, gc.disable),
    "print": attribute(builtins, "print", repr),
    "warning filters": (lambda: list(warnings.filters), lambda: warnings.filterwarnings("error", "mine")),
    "log level": (
        lambda: logging.getLogger("job").isEnabledFor(5),
        lambda: logging.getLogger("job").setLevel(1),
    ),
    "log handlers": (
        lambda: len(logging.root.handlers),
        lambda: logging.root.addHandler(logging.NullHandler()),
    ),
    "disabled logger": attribute(logging.getLogger("job"), "disabled", True),
    "propagating logger": attribute(logging.getLogger("job"), "propagate", False),
    "shared handler's format": (
        lambda: logging.lastResort.formatter,
        lambda: logging.lastResort.setFormatter(logging.Formatter()),
    ),
    "record factory": (logging.getLogRecordFactory, lambda: logging.setLogRecordFactory(print)),
    "figures": (
        lambda: len(find("matplotlib.pyplot:get_fignums")()),
        lambda: find("matplotlib.pyplot:figure")(),
    ),
    "signal handler": (
        lambda: signal.getsignal(signal.SIGTERM),
        lambda: signal.signal(signal.SIGTERM, print),
    ),
    "start method": (
        lambda: multiprocessing.get_start_method(True),
        lambda: multiprocessing.set_start_method("spawn", True),
    ),
    "default dtype": (lambda: torch.ones(1).dtype, lambda: torch.set_default_dtype(torch.float64)),
    "default device": (lambda: torch.ones(1).device, lambda: torch.set_default_device("meta")),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        lambda: torch.use_deterministic_algorithms(True),
    ),
    "anomaly mode": (torch.is_anomaly_enabled, lambda: torch.set_anomaly_enabled(True)),
    "matmul precision": (
        torch.get_float32_matmul_precision,
        lambda: torch.set_float32_matmul_precision("medium"),
    ),
    "tf32": attribute(backends.cudnn, "allow_tf32", False),
    "fp32 precision": attribute(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "mkldnn": attribute(backends.mkldnn, "enabled", False),
    "attention kernel": (backends.cuda.math_sdp_enabled, lambda: backends.cuda.enable_math_sdp(False)),
    "print options": (lambda: repr(torch.tensor(0.123456)), lambda: torch.set_printoptions(precision=1)),
    "intra-op threads": (torch.get_num_threads, lambda: torch.set_num_threads(3)),
    "module hooks": (
        lambda: torch.nn.Identity()(1),
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: 2),
    ),
}


@pytest.mark.parametrize("name", STATE)
def test_a_change_stays_on_its_rank(name):
    read, change = STATE[name]

    def main():
        before = read()
        dist.barrier()
        if dist.get_rank() == 1:
            change()
        dist.barrier()
        return read() != before

    outside = read()
    assert pgworld.run(main, world_size=3) == [False, True, False]
    assert read() == outside


@pytest.mark.world(2)
def test_blocks_that_span_a_collective(rank):
    kernel = SDPBackend.FLASH_ATTENTION if rank else SDPBackend.MATH
    with (
        sdpa_kernel(kernel),
        torch.utils.checkpoint.set_checkpoint_early_stop(bool(rank)),
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("default")
        dist.barrier()
        print(rank)
        warnings.warn("the same text on both ranks", stacklevel=1)
        assert (
            backends.cuda.flash_sdp_enabled()
            == torch.utils.checkpoint._enable_checkpoint_early_stop
            == bool(rank)
        )
        dist.barrier()
    assert output.getvalue() == f"{rank}\n" and len(caught) == 1


@pytest.mark.world(3)
def test_torchruns_variables_reach_children(rank):
    assert subprocess.getoutput("echo $RANK $LOCAL_RANK $WORLD_SIZE") == f"{rank} {rank} 3"
    assert dist.is_torchelastic_launched()


def test_the_callers_later_changes_reach_ranks_that_made_none(monkeypatch):
    with pgworld.World(2) as world:
        world.exec("import os, sys; os.environ['OWN'] = 'kept'")
        monkeypatch.setenv("LATER", "seen")
        monkeypatch.syspath_prepend("later")
        assert (
            world.exec("os.environ['OWN'], os.environ['LATER'], sys.path[0]")
            == [("kept", "seen", "later")] * 2
        )


def test_users_can_add_state_of_their_own(monkeypatch):
    rows, library = len(table.TABLE), types.ModuleType("some_library")
    library.current, library.registry, hidden = None, {}, [0]
    monkeypatch.setitem(sys.modules, "some_library", library)

    def main(registry):
        module, rank = sys.modules["some_" + "library"], dist.get_rank()
        vars(module)["current"] = registry[rank] = hidden[0] = rank
        dist.barrier()
        return module.current, dict(registry), hidden[0]

    try:
        pgworld.own("some_library:current")
        pgworld.own(library, "registry", contents=True)
        pgworld.own(get=lambda: hidden[0], set=lambda value: hidden.__setitem__(0, value))
        with pytest.raises(pgworld.UsageError, match="no such attribute"):
            pgworld.own("some_library.missing")
        assert pgworld.run(main, library.registry, world_size=2) == [(0, {0: 0}, 0), (1, {1: 1}, 1)]
    finally:
        del table.TABLE[rows:]
    assert (library.current, library.registry, hidden) == (None, {}, [0])


@pytest.mark.parametrize(
    "row",
    [
        row
        for row in itertools.chain(table.TABLE, *table.ON_USE.values())
        if row.required and row.module.startswith("torch")
    ],
    ids=lambda row: row.path or row.module,
)
def test_torch_still_has_each_private_name(row):
    if row.module.startswith("torch.utils._debug_mode.") and torch.__version__ < "2.12":
        assert not Path(find("torch.utils._debug_mode:__file__")).name.startswith("__init__")
        return
    find(f"{row.module}:")
    assert row.resolve() is not None


def test_a_name_that_has_gone_is_named():
    with pytest.raises(pgworld.UnsupportedError, match=r"torch\.distributed\._gone, which torch 2\."):
        find("torch.distributed:_gone")


def test_configuring_logging_closes_no_other_ranks_file(tmp_path):
    bystander = logging.getLogger("bystander")

    def main():
        file = {"class": "logging.FileHandler", "filename": tmp_path / str(dist.get_rank()), "mode": "w"}
        held = {"class": "logging.handlers.MemoryHandler", "capacity": 10, "target": "file"}
        root = {"handlers": ["held"], "level": "INFO"}
        logging.config.dictConfig({"version": 1, "handlers": {"file": file, "held": held}, "root": root})
        dist.barrier()
        logging.info("rank %d", dist.get_rank())
        return bystander.disabled

    assert pgworld.run(main, world_size=2) == [True, True] and not bystander.disabled
    assert [(tmp_path / name).read_text() for name in "01"] == ["rank 0\n", "rank 1\n"]
