"""What pgworld adds to the libraries under it, and how large a world the fake backend stands in for."""

import contextlib
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
import torch.distributed as dist
from pgworld_backends.ucc import library
from pgworld_backends.ucc.teams import Kind, Session, Team, finish
from torch import nn

import pgworld
from benchmarks.harness import Row, median_seconds

RANKS = 4
ELEMENTS = 4 << 20
STEPS = 10
WITHIN_A_TENTH = 0.91
HUGE = 4096
Steps = Callable[[], object]


@contextlib.contextmanager
def _through_pgworld(backend: str) -> Iterator[Steps]:
    with pgworld.World(RANKS, backend=backend) as world:
        world.exec(f"tensor = torch.zeros({ELEMENTS})")
        yield lambda: world.exec(f"for _ in range({STEPS}): dist.all_reduce(tensor)")


@contextlib.contextmanager
def _gloo_directly() -> Iterator[Steps]:
    store, tensors = dist.HashStore(), [torch.zeros(ELEMENTS) for _ in range(RANKS)]

    def steps(group: dist.ProcessGroupGloo, tensor: torch.Tensor) -> None:
        for _ in range(STEPS):
            group.allreduce([tensor]).wait()

    with ThreadPoolExecutor(RANKS) as pool:
        groups = list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, RANKS), range(RANKS)))
        yield lambda: list(pool.map(steps, groups, tensors))


@contextlib.contextmanager
def _ucc_directly(threads: bool) -> Iterator[Steps]:
    """The binding alone: one thread polls every context, or each rank has a thread."""
    session, store = Session(library.load()), dist.HashStore()
    teams = [Team(session.library, session.context(rank), store, rank, RANKS) for rank in range(RANKS)]
    tensors = {team: torch.zeros(ELEMENTS) for team in teams}
    finish([team.ready for team in teams], 60)

    def steps(own: list[Team]) -> None:
        for _ in range(STEPS):
            finish([t.post(Kind.ALLREDUCE, tensors[t], tensors[t], in_place=True) for t in own], 60)

    with ThreadPoolExecutor(RANKS) as pool:
        yield lambda: list(pool.map(steps, [[team] for team in teams] if threads else [teams]))
    finish([team.destroy() for team in teams], 60)
    session.close()


def _all_reduce_row(backend: str, peers: dict[str, contextlib.AbstractContextManager[Steps]]) -> Row:
    """The contenders take turns, so that a change in the machine's load falls on them all."""
    with contextlib.ExitStack() as stack:
        ways = {
            name: stack.enter_context(way) for name, way in {"": _through_pgworld(backend), **peers}.items()
        }
        rounds = [{name: median_seconds(steps, 1, 0) for name, steps in ways.items()} for _ in range(10)][1:]
    times = {name: statistics.median(each[name] for each in rounds) / STEPS for name in ways}
    return Row(f"all_reduce, 16 MiB, {backend}", RANKS, times.pop(""), times, WITHIN_A_TENTH)


def _one_all_reduce() -> None:
    dist.all_reduce(torch.ones(1))


def _spawn_plain_processes() -> None:
    program = (
        "import sys, torch, torch.distributed as dist\n"
        f"dist.init_process_group('gloo', sys.argv[1], rank=int(sys.argv[2]), world_size={RANKS})\n"
        "dist.all_reduce(torch.ones(1))\n"
        "dist.destroy_process_group()"
    )
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            [sys.executable, "-c", program, f"file://{folder}/store", str(rank)] for rank in range(RANKS)
        ]
        with ThreadPoolExecutor(RANKS) as pool:
            list(pool.map(subprocess.check_call, commands))


class _Block(nn.Module):
    """With the parameters of a Llama 3 8B block."""

    def __init__(self, width: int = 4096, hidden: int = 14336, heads: int = 32, groups: int = 8) -> None:
        super().__init__()
        self.head = width // heads
        sizes = (width, groups * self.head, groups * self.head)
        self.projections = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)
        self.out, self.norms = (
            nn.Linear(width, width, bias=False),
            nn.ModuleList(nn.RMSNorm(width) for _ in "ab"),
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        q, k, v = (each(normed).unflatten(2, (-1, self.head)).transpose(1, 2) for each in self.projections)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def _fsdp_step(depth: int) -> None:
    from torch._subclasses import FakeTensorMode
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (HUGE,))
    with FakeTensorMode():
        blocks = [_Block() for _ in range(depth)]
        model = nn.Sequential(nn.Embedding(128_256, 4096), *blocks, nn.Linear(4096, 128_256, bias=False))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.zeros(1, 2048, dtype=torch.long)).sum().backward()
        optimizer.step()


def _plan(depth: int, with_pgworld: bool) -> tuple[float, float]:
    """Seconds from nothing to the end of the first step, and the process's peak memory in GB."""
    start = time.perf_counter()
    if with_pgworld:
        pgworld.run(_fsdp_step, depth, world_size=HUGE, backend="fake", ranks=[0])
    else:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=HUGE, store=FakeStore())
        _fsdp_step(depth)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (1e9 if sys.platform == "darwin" else 1e6)


def _plan_in_a_new_process(depth: int, with_pgworld: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_plan, depth, with_pgworld).result()


def rows() -> Iterator[Row]:
    # First, because a new process inherits this one's peak. torch's fake group takes minutes at full depth.
    seconds, peak = _plan_in_a_new_process(32, True)
    yield Row(f"first FSDP2 step, 8B, fake ({peak:.2f} GB at peak)", HUGE, seconds, {"limit": 10.0}, 1)
    (seconds, _), (theirs, _) = _plan_in_a_new_process(1, True), _plan_in_a_new_process(1, False)
    yield Row("the same with one block of 32", HUGE, seconds, {"torch's fake group": theirs}, 2)

    yield _all_reduce_row("gloo", {"library, a thread each": _gloo_directly()})
    try:
        library.load()
    except pgworld.BackendUnavailableError as error:
        print(f"  no row for ucc: {error}", file=sys.stderr)
    else:
        peers = {"library, a thread each": _ucc_directly(True), "library, one thread": _ucc_directly(False)}
        yield _all_reduce_row("ucc", peers)

    own = median_seconds(lambda: pgworld.run(_one_all_reduce, world_size=RANKS, backend="gloo"), 9)
    spawned = median_seconds(_spawn_plain_processes, 3, 0)
    yield Row("start, all_reduce and stop, gloo", RANKS, own, {"new processes": spawned}, 50)
