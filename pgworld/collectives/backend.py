"""The protocol between pgworld and whatever moves the bytes."""

import abc
import functools
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pgworld.errors import UnsupportedError, UsageError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from pgworld.options import Options


class Communicator(abc.ABC):
    """Moves the bytes of one group.

    A method is called once for a whole collective, when every member has arrived and they all agree, and
    returns when the data has moved. Lists are in the order of the group's ranks. Tensors are dense and
    contiguous, and those that correspond have one shape and dtype. An input shares no memory with an output,
    except that `all_gather_single`'s may be its own part of its output. `op` is `SUM`, `PRODUCT`, `MIN`,
    `MAX`, `BAND`, `BOR` or `BXOR`; pgworld expresses `AVG` and `PREMUL_SUM` through `SUM`.

    Only `all_reduce` and `transfer` must be written. The rest are expressed through those two, so override
    what the library has, and call `super()` for a form that it lacks, such as uneven sizes.
    """

    moves_data: Literal[True] = True
    devices: "Sequence[torch.device] | None" = None
    """Where each member's tensors must be, if that matters. pgworld copies others there and back."""

    def reduces(self, dtype: "torch.dtype", op: str) -> bool:
        """If not, pgworld reduces them in a wider dtype, as real and imaginary parts, or bit by bit."""
        return True

    def carries(self, dtype: "torch.dtype") -> bool:
        """Asked for operations that do not reduce. If not, pgworld passes the tensors' bytes as uint8."""
        return True

    @abc.abstractmethod
    def all_reduce(self, tensors: "list[Tensor]", op: str) -> None: ...

    @abc.abstractmethod
    def transfer(self, output: "Tensor", destination: int, input: "Tensor", source: int) -> None:
        """A send and the receive that it matched. The two ranks differ."""

    def reduce(self, tensors: "list[Tensor]", op: str, root: int) -> None:
        """Only the root's tensor may change."""
        self.all_reduce(spare_all_but(root, tensors), op)

    def broadcast(self, tensors: "list[Tensor]", root: int) -> None:
        for rank, tensor in enumerate(tensors):
            deliver(self, tensor, rank, tensors[root], root)

    def all_gather(self, outputs: "list[list[Tensor]]", inputs: "list[Tensor]") -> None:
        """`outputs[j][i]` receives `inputs[i]`. Sizes may differ by `i`."""
        for rank, targets in enumerate(zip(*outputs)):
            targets[rank].copy_(inputs[rank])
            self.broadcast(list(targets), rank)

    def reduce_scatter(self, outputs: "list[Tensor]", inputs: "list[list[Tensor]]", op: str) -> None:
        """`outputs[j]` receives the reduction over `i` of `inputs[i][j]`. Sizes may differ by `j`."""
        for rank, sources in enumerate(map(list, zip(*inputs))):
            sources[rank] = outputs[rank].copy_(sources[rank])
            self.reduce(sources, op, rank)

    def gather(self, outputs: "list[Tensor]", inputs: "list[Tensor]", root: int) -> None:
        """The root's `outputs[i]` receives `inputs[i]`. Sizes may differ."""
        for rank, input in enumerate(inputs):
            deliver(self, outputs[rank], root, input, rank)

    def scatter(self, outputs: "list[Tensor]", inputs: "list[Tensor]", root: int) -> None:
        """`outputs[j]` receives the root's `inputs[j]`. Sizes may differ."""
        for rank, output in enumerate(outputs):
            deliver(self, output, rank, inputs[rank], root)

    def all_to_all(self, outputs: "list[list[Tensor]]", inputs: "list[list[Tensor]]") -> None:
        """`outputs[j][i]` receives `inputs[i][j]`. Sizes may differ."""
        for rank, sources in enumerate(inputs):
            self.scatter([row[rank] for row in outputs], sources, rank)

    def all_gather_single(self, outputs: "list[Tensor]", inputs: "list[Tensor]") -> None:
        """`all_gather` into one flat tensor for each rank."""
        self.all_gather([list(output.tensor_split(len(inputs))) for output in outputs], inputs)

    def reduce_scatter_single(self, outputs: "list[Tensor]", inputs: "list[Tensor]", op: str) -> None:
        """`reduce_scatter` from one flat tensor for each rank."""
        self.reduce_scatter(outputs, [list(input.tensor_split(len(outputs))) for input in inputs], op)

    def all_to_all_single(self, outputs: "list[Tensor]", inputs: "list[Tensor]") -> None:
        """`all_to_all` between flat tensors that are split evenly."""
        count = len(inputs)
        self.all_to_all(*([list(whole.tensor_split(count)) for whole in side] for side in (outputs, inputs)))

    def barrier(self) -> None:  # noqa: B027
        """Every member has arrived already, so there is nothing that must be done."""

    def close(self) -> None:  # noqa: B027
        """The group has been destroyed, or the world closed."""


class ProcessCommunicator(Communicator):
    """One that can also serve a single member, for a rank that is a process of its own.

    Lists of members then hold only that one, and the root's lists are empty on other ranks. It must override
    every collective, since the defaults reach into other members' tensors.
    """

    @abc.abstractmethod
    def start_message(self, tensor: "Tensor", destination: int, source: int, tag: int) -> Callable[[], None]:
        """Post this member's end of a message. The result is called, on another thread, to wait for it."""

    @abc.abstractmethod
    def abort(self) -> None:
        """From any thread: make calls that wait for a peer raise. The communicator is then never closed."""


def deliver(
    communicator: Communicator, output: "Tensor", destination: int, input: "Tensor", source: int
) -> None:
    """`transfer`, except that what a rank sends to itself is only copied."""
    if destination != source:
        communicator.transfer(output, destination, input, source)
    elif output is not input:
        output.copy_(input)


def spare_all_but(root: int, tensors: "list[Tensor]") -> "list[Tensor]":
    """Copies in place of the other ranks' tensors, for an operation that would write to them."""
    return [tensor if rank == root else tensor.clone() for rank, tensor in enumerate(tensors)]


class Part(NamedTuple):
    """What one rank passed. Each side is a tensor, a list with one for each member, or None."""

    rank: int
    input: Any
    output: Any


class StandIn(abc.ABC):
    """Takes a communicator's place in a backend that moves no data, so that some members may be absent."""

    moves_data: Literal[False] = False

    @abc.abstractmethod
    def fill(self, kind: str, source: int | None, parts: list[Part], content: str) -> None:
        """Leave something in the outputs. Tensors are as the program passed them, so they may be strided.

        `parts` has the members that run. `source` is the root, or the sender if `kind` is "message".
        `content` is "objects" inside an object collective, "votes" where pipeline stages agree by sending 1,
        "replicas" where DDP or FSDP broadcasts what every rank has already, and otherwise "data".
        """

    def close(self) -> None:  # noqa: B027
        """The group has been destroyed, or the world closed."""


class Backend(abc.ABC):
    """One for each world. Register a subclass in the `pgworld.backends` entry-point group."""

    def __init__(self, options: "Options") -> None:
        """Raise `BackendUnavailableError` if this machine cannot run such a world."""
        self.options = options

    @classmethod
    def version(cls) -> str:
        """The library's name and version, for `pgworld doctor`."""
        return ""

    @classmethod
    def torch_backend(cls, options: "Options") -> str:
        """For a rank that is a process of its own: the name to give `init_process_group`, ready for use."""
        raise UnsupportedError(f"the {options.backend_name} backend works only with host='threads'")

    @abc.abstractmethod
    def connect(self, ranks: Sequence[int]) -> Communicator | StandIn:
        """Called when the group of these global ranks first communicates."""

    def close(self) -> None:  # noqa: B027
        """Called after every communicator's `close`."""


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name.lower(): entry for entry in metadata.entry_points(group="pgworld.backends")}


def backend_names() -> list[str]:
    return sorted(_entry_points())


def load_backend(name: str) -> type[Backend]:
    if name not in _entry_points():
        _entry_points.cache_clear()  # It may have been installed since the last look.
    if name not in _entry_points():
        raise UsageError(f"unknown backend {name!r}; the backends are {', '.join(backend_names())}")
    return _entry_points()[name].load()


def backend_class(options: "Options") -> type[Backend]:
    return options.backend if isinstance(options.backend, type) else load_backend(options.backend_name)
