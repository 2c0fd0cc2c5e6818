"""The protocol between pgworld and whatever moves the bytes."""

import abc
import functools
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING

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
    """

    def reduces(self, dtype: "torch.dtype", op: str) -> bool:
        """If not, pgworld converts the tensors to float32 or int64 and back."""
        return True

    @abc.abstractmethod
    def all_reduce(self, tensors: "list[Tensor]", op: str) -> None: ...

    @abc.abstractmethod
    def reduce(self, tensors: "list[Tensor]", op: str, root: int) -> None:
        """Only the root's tensor may change."""

    @abc.abstractmethod
    def broadcast(self, tensors: "list[Tensor]", root: int) -> None: ...

    @abc.abstractmethod
    def all_gather(self, outputs: "list[list[Tensor]]", inputs: "list[Tensor]") -> None:
        """`outputs[j][i]` receives `inputs[i]`. Sizes may differ by `i`."""

    @abc.abstractmethod
    def reduce_scatter(self, outputs: "list[Tensor]", inputs: "list[list[Tensor]]", op: str) -> None:
        """`outputs[j]` receives the reduction over `i` of `inputs[i][j]`. Sizes may differ by `j`."""

    @abc.abstractmethod
    def gather(self, outputs: "list[Tensor]", inputs: "list[Tensor]", root: int) -> None:
        """The root's `outputs[i]` receives `inputs[i]`."""

    @abc.abstractmethod
    def scatter(self, outputs: "list[Tensor]", inputs: "list[Tensor]", root: int) -> None:
        """`outputs[j]` receives the root's `inputs[j]`."""

    @abc.abstractmethod
    def all_to_all(self, outputs: "list[list[Tensor]]", inputs: "list[list[Tensor]]") -> None:
        """`outputs[j][i]` receives `inputs[i][j]`. Sizes may differ."""

    @abc.abstractmethod
    def transfer(self, output: "Tensor", destination: int, input: "Tensor", source: int) -> None:
        """A send and the receive that it matched."""

    def all_gather_single(self, outputs: "list[Tensor]", inputs: "list[Tensor]") -> None:
        """`all_gather` into one flat tensor for each rank."""
        self.all_gather([list(output.tensor_split(len(inputs))) for output in outputs], inputs)

    def reduce_scatter_single(self, outputs: "list[Tensor]", inputs: "list[Tensor]", op: str) -> None:
        """`reduce_scatter` from one flat tensor for each rank."""
        self.reduce_scatter(outputs, [list(input.tensor_split(len(outputs))) for input in inputs], op)

    def barrier(self) -> None:  # noqa: B027
        """Every member has arrived already, so there is nothing that must be done."""

    def close(self) -> None:  # noqa: B027
        """The group has been destroyed, or the world closed."""


class Backend(abc.ABC):
    """One for each world. Register a subclass in the `pgworld.backends` entry-point group."""

    def __init__(self, options: "Options") -> None:
        """Raise `BackendUnavailableError` if this machine cannot run such a world."""
        self.options = options

    @classmethod
    def torch_backend(cls, options: "Options") -> str:
        """For a rank that is a process of its own: the name to give `init_process_group`, ready for use."""
        raise UnsupportedError(f"the {options.backend_name} backend works only with host='threads'")

    @abc.abstractmethod
    def connect(self, ranks: Sequence[int]) -> Communicator:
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
