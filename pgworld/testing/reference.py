"""`assert_matches_reference`: checks a parallel model against the same model on one rank."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pgworld.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

__tracebackhide__ = True
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def assert_matches_reference(
    parallel: "Module",
    reference: "Module",
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: "Callable[[Any], Tensor] | None" = None,
    gradients: bool = True,
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> None:
    """On every rank: run both models forward and backward on this rank's inputs, and compare them.

    Outputs and the inputs' gradients must match the reference's. Parameters' gradients must match the
    reference's averaged over the ranks, which is right for data parallelism, for tensor parallelism and for
    both together. `loss` maps a model's output to a scalar; the default gives every element a fixed random
    weight. The models' `.grad`s are left as they were.
    """
    import torch
    import torch.distributed as dist

    from pgworld.collectives.replicas import assert_replicated

    _check_models(parallel, reference)
    assert_replicated({"reference": dict(reference.named_parameters())})
    inputs = (args, dict(kwargs or {}))
    with _fresh_gradients(parallel, reference), torch.set_grad_enabled(gradients):
        their_inputs, our_inputs = _own_inputs(inputs, _whole), _own_inputs(inputs, lambda tensor: tensor)
        # From one state of the generator, so that dropout draws the same masks in both.
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            expected = reference(*their_inputs[0], **their_inputs[1])
        actual = _map(_whole, parallel(*our_inputs[0], **our_inputs[1]))
        pairs = _pair("output", _leaves(actual), _leaves(expected))
        if not pairs:
            raise UsageError("the models return no tensor, so there is nothing to compare")
        if gradients:
            _backward(actual, expected, pairs, loss)
            pairs += _pair("the gradient of input", _gradients(our_inputs), _gradients(their_inputs))
            pairs += _parameter_gradients(parallel, reference)
    # Only now, so that a rank that fails leaves no other in a collective.
    problems = [problem for pair in pairs if (problem := _difference(*pair, rtol, atol))]
    if problems:
        names = ", ".join(name for name, _ in problems[1:9]) + ", ..." * (len(problems) > 9)
        lines = [f"{problems[0][0]} does not match the reference on rank {dist.get_rank()}", problems[0][1]]
        raise AssertionError("\n".join(lines + [f"Also different: {names}"] * bool(names)))


def _check_models(parallel: Any, reference: Any) -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        raise UsageError("assert_matches_reference compares a parallel model, so call it inside a rank")
    if not isinstance(parallel, torch.nn.Module) or not isinstance(reference, torch.nn.Module):
        raise UsageError("assert_matches_reference takes the parallel module, its reference, then the inputs")
    shared = set(parallel.parameters()) & set(reference.parameters())
    if shared or any(hasattr(parameter, "full_tensor") for parameter in reference.parameters()):
        raise UsageError(
            "the reference is part of the parallel model, or is parallel itself. "
            "Make it with copy.deepcopy(model) before parallelizing."
        )


@contextlib.contextmanager
def _fresh_gradients(*models: "Module") -> Iterator[None]:
    saved = [(parameter, parameter.grad) for model in models for parameter in model.parameters()]
    for parameter, _ in saved:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in saved:
            parameter.grad = gradient


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    import torch

    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


def _leaves(tree: Any) -> "dict[str, Tensor]":
    import torch

    pytree = torch.utils._pytree
    leaves = pytree.tree_flatten_with_path(tree)[0]
    return {pytree.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _own_inputs(inputs: Any, convert: Callable[[Any], Any]) -> Any:
    return _map(lambda tensor: convert(tensor.detach()).clone().requires_grad_(tensor.requires_grad), inputs)


def _gradients(inputs: Any) -> "dict[str, Tensor]":
    named = _leaves(inputs[0]) | _leaves(inputs[1])
    return {name: _gradient(tensor) for name, tensor in named.items() if tensor.requires_grad}


def _gradient(tensor: "Tensor") -> "Tensor":
    import torch

    return _whole(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).to_dense()


def _pair(
    what: str, actual: "dict[str, Tensor]", expected: "dict[str, Tensor]"
) -> list[tuple[str, Any, Any]]:
    if actual.keys() != expected.keys():
        sides = (("parallel model", actual.keys() - expected), ("reference", expected.keys() - actual))
        words = [f"only the {side} has {what}{min(names)}" for side, names in sides if names]
        raise AssertionError("the models do not correspond: " + ", and ".join(words))
    return [(f"{what}{name}", actual[name], expected[name]) for name in expected]


def _own_part(whole: "Tensor", like: "Tensor") -> "Tensor":
    """A plain tensor that is smaller than the reference's along one dimension is the rank's chunk of it."""
    import torch.distributed as dist

    cut = [dim for dim, (size, part) in enumerate(zip(whole.shape, like.shape)) if size != part]
    if whole.ndim != like.ndim or len(cut) != 1:
        return whole
    chunk = whole.chunk(dist.get_world_size(), cut[0])[dist.get_rank() :][:1]
    return chunk[0] if chunk and chunk[0].shape == like.shape else whole


def _backward(actual: Any, expected: Any, pairs: list[tuple[str, Any, Any]], loss: Any) -> None:
    import torch

    if any(_own_part(theirs, ours).shape != ours.shape for _, ours, theirs in pairs):
        return  # The comparison of the outputs will say so.
    if loss is not None:
        loss(actual).backward()
        loss(expected).backward()
        return
    # A plain sum would hide mistakes: after a softmax or a layer norm, its gradient is zero.
    generator = torch.Generator().manual_seed(0)
    our_terms, their_terms = [], []
    for _, ours, theirs in pairs:
        if theirs.requires_grad:
            weights = torch.randn(theirs.shape, generator=generator).to(theirs)
            their_terms.append((theirs * weights).sum().real)
            our_terms += [(ours * _own_part(weights, ours)).sum().real] * ours.requires_grad
    for terms in filter(None, (our_terms, their_terms)):
        torch.autograd.backward(terms)


def _parameter_gradients(parallel: "Module", reference: "Module") -> list[tuple[str, Any, Any]]:
    import torch.distributed as dist

    def gradients(model: "Module") -> "dict[str, Tensor]":
        return {
            ".".join(part for part in name.split(".") if part not in _WRAPPERS): _gradient(parameter)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }

    actual, expected = gradients(parallel), gradients(reference)
    for gradient in expected.values():
        dist.all_reduce(gradient)
        gradient.div_(dist.get_world_size())
    return _pair("the gradient of ", actual, expected)


def _difference(name: str, actual: Any, expected: Any, rtol: float, atol: float) -> tuple[str, str] | None:
    import torch

    try:
        torch.testing.assert_close(
            actual.detach(), _own_part(expected.detach(), actual), rtol=rtol, atol=atol, check_dtype=False
        )
    except AssertionError as error:
        return name, str(error).replace("\n\n", "\n")
    return None
