"""Reads pictures as a viewer would, and writes traces with known times."""

import html.parser

from pgworld.pictures.blocks import Cards, Grid, Section, Tile
from pgworld.trace import Record

PRELUDE = """
import torch
import torch.distributed as dist
import pgworld
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

rank = dist.get_rank()

def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)
"""


class Markup(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data + " "


def blocks_of(picture, kind):
    def walk(blocks):
        for block in blocks:
            yield from walk(block.blocks) if isinstance(block, Section) else [block]

    return [block for block in walk(picture.blocks) if isinstance(block, kind)]


def whole_of(picture):
    """For each panel of a DTensor, its tiles in rows."""
    return [[cells for _, cells in grid.rows] for grid in blocks_of(picture, Grid)]


def cards_of(picture):
    return [tile for cards in blocks_of(picture, Cards) for tile in cards.tiles]


def numbers_in(tile: Tile):
    return [[float(word) for word in line.split()] for line in tile.values]


def call(rank, op, at, size=4, *, members=(0, 1, 2, 3), number=1, wait=True, **fields):
    """A record of a call made after `at` seconds of work. `wait` is when it was waited for, if later."""
    fields = {"run": 1, "group": "default", "input_bytes": (size,), "output_bytes": (size,), **fields}
    waited = at if wait is True else wait
    times = {"busy_before": at, "busy_before_wait": waited, "issued_at": at}
    return Record(rank, op, members=members, sequence_number=number, shape=(1,), dtype="f", **times, **fields)


def forward_pipeline(stages, batches):
    """Records, and how long each rank worked, when each stage takes one second for each batch."""
    records, members = [], tuple(range(stages))
    for rank in members:
        for batch in range(batches):
            if rank > 0:
                records.append(call(rank, "recv", float(batch), peer=rank - 1, members=members))
            if rank < stages - 1:
                records.append(call(rank, "send", batch + 1.0, peer=rank + 1, members=members, wait=None))
    return records, {(1, rank): float(batches) for rank in members}
