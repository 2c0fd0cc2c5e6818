"""The demo's training loop. It is ordinary torch.distributed code, and runs under torchrun too."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from tqdm import tqdm

from pgworld.demo.model import GPT, shard
from pgworld.demo.text import load_text

BATCH = 16
STEPS = 200


class Result(NamedTuple):
    losses: list[float]
    """Averaged over the ranks, so the same on each."""
    sample: str


def encode(text: str) -> tuple[Tensor, list[str]]:
    """The text as tokens, and the character that each token stands for."""
    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    return torch.tensor([token_of[character] for character in text]), alphabet


def next_character_loss(model: GPT, tokens: Tensor) -> Tensor:
    """On a batch drawn with the global generator."""
    starts = torch.randint(len(tokens) - model.context, (BATCH, 1))
    windows = tokens[starts + torch.arange(model.context + 1)]
    return torch.nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def write_sample(sharded: GPT, prompt: Tensor, alphabet: list[str], length: int) -> str:
    """A collective, since it gathers the weights. Sampling then needs no communication."""
    model = GPT(len(alphabet)).eval()
    weights = {}
    for name, weight in sharded.state_dict().items():
        # One mesh dimension at a time: DTensor warns if it must chain two gathers itself.
        weights[name] = weight.redistribute(placements=(Replicate(), *weight.placements[1:])).full_tensor()
    model.load_state_dict(weights)
    tokens, generator = prompt.tolist(), torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-model.context :]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.6).softmax(0), 1, generator=generator)))
    return "".join(alphabet[token] for token in tokens[len(prompt) :])


def train(
    text: str | None = None, steps: int = STEPS, sample_length: int = 300, progress: bool = False
) -> Result:
    """Call this on every rank of a world of even size."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    tokens, alphabet = encode(load_text() if text is None else text)
    torch.manual_seed(0)
    model = shard(GPT(len(alphabet)), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    # Ranks that share a model's matrices must see the same batches and drop the same activations.
    torch.manual_seed(1 + mesh["dp"].get_local_rank())

    losses = []
    with tqdm(range(steps), "training", unit="step", disable=not progress or dist.get_rank() > 0) as bar:
        for step in bar:
            optimizer.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 10, 1, 3 * (1 - step / steps))
            optimizer.zero_grad()
            loss = next_character_loss(model, tokens)
            loss.backward()
            optimizer.step()
            loss = loss.detach()
            dist.all_reduce(loss)
            losses.append(loss.item() / dist.get_world_size())
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
    return Result(losses, write_sample(model, tokens[: model.context], alphabet, sample_length))
