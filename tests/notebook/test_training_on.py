"""After a cell has ended badly, a model from an earlier cell trains as a new one of its weights would."""

import pytest

SET_UP = """%%ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

class Trap(torch.nn.Module):
    def forward(self, x):
        traps.get("forward", int)()
        x.register_hook(lambda _: traps.get("backward", list)() or None)
        return x

def make(kind):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), Trap(), torch.nn.Linear(8, 8))
    if kind == "ddp":
        net = DistributedDataParallel(net, bucket_cap_mb=0.0001)
    else:
        for part in (net[0], net[2], net):
            fully_shard(part)
    return net, torch.optim.SGD(net.parameters(), lr=0.1)

def step(net, optimizer):
    optimizer.zero_grad()
    loss = net(torch.full((2, 8), rank + 1.0)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()

def sleep():
    print("asleep")
    time.sleep(1000)

traps = {}"""
ENDINGS = {
    "ZeroDivisionError": "lambda: 1 / 0",
    "DeadlockError": "lambda: dist.recv(torch.ones(1), 0)",
    "KeyboardInterrupt": "sleep",
}


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("error", ENDINGS)
def test_a_model_trains_on(kernel, kind, phase, error):
    kernel.release_output()
    kernel.run(SET_UP)
    kernel.run(
        f"%%ranks\nhurt, spared = make({kind!r}), make({kind!r})\nfor _ in 'ab': step(*hurt), step(*spared)"
    )
    cell = kernel.start(f"%%ranks\nif rank == 1: traps[{phase!r}] = {ENDINGS[error]}\nstep(*hurt)")
    if error == "KeyboardInterrupt":
        kernel.wait(cell, lambda cell: cell.stdout)
        kernel.interrupt()
    assert kernel.finish(cell).error == error
    same = kernel.run("%%ranks\ntraps.clear()\n[step(*hurt) == step(*spared) for _ in 'abc']")
    assert same.value == "ranks 0-3: [True, True, True]"
