"""Reads ranks' live objects without a process group, so it works outside a rank and starts no collective.

The private names of torch that pictures need are all here.
"""

import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pgworld.collectives.work import unseen
from pgworld.pictures.words import clipped


def is_a(thing: Any, path: str) -> bool:
    """Whether `thing` is a `module:Class`. It cannot be if the module is not yet imported."""
    module, _, name = path.partition(":")
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def own_rank(thing: Any) -> int:
    """Whose a thing is, when it does not come in a `PerRank`."""
    if isinstance(thing, torch.nn.Module):
        thing = next((p for p in thing.parameters() if hasattr(p, "device_mesh")), None)
    mesh = getattr(thing, "device_mesh", thing)
    if is_a(mesh, "torch.distributed.device_mesh:DeviceMesh"):
        return rank_of(mesh)
    return dist.get_rank() if dist.is_initialized() else 0


def rank_of(mesh: Any) -> int:
    return mesh._rank


def ranks_of(mesh: Any) -> Any:
    """`mesh.mesh` as an array. For a slice of a mesh, that would ask the default group for the rank."""
    with unseen(), torch._C.DisableTorchFunction():
        slices = np.array(mesh._layout.remap_to_tensor(mesh._rank_map).tolist())
    return slices[(slices == rank_of(mesh)).reshape(len(slices), -1).any(axis=1).argmax()]


def dimension_names(mesh: Any) -> list[str]:
    return [clipped(str(name), 40) for name in mesh.mesh_dim_names or (f"dim {d}" for d in range(mesh.ndim))]


def local_of(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def bytes_of(tensor: Any) -> int:
    local = local_of(tensor)
    return 0 if torch.nn.parameter.is_lazy(local) else local.numel() * local.element_size()


def values_of(tensor: Any) -> Any:
    """The rank's own elements as an array, or None for a tensor that has none, such as a meta or fake one."""
    local = local_of(tensor)
    if is_a(local, "torch.distributed._functional_collectives:AsyncCollectiveTensor"):
        # Outside a rank nothing can be waited for, and the run that started the collective has ended.
        local = local.trigger_wait() if dist.is_initialized() else local.elem
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.is_meta:
        return None
    with unseen(), torch._C.DisableTorchFunction():
        if local.layout is torch.strided and local.numel() and not local.untyped_storage().size():
            return None  # FSDP has freed it.
        return np.array(local.to_dense().tolist()).reshape(tuple(local.shape))


def is_flattened(parameter: Any) -> bool:
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


def split_factor_of(placement: Any) -> int:
    """1 for `Shard`, more for a strided shard, and 0 for a placement that does not cut the tensor."""
    return int(getattr(placement, "split_factor", placement.is_shard()))


def placement_text(placement: Any) -> str:
    if hasattr(placement, "split_factor"):
        return f"StridedShard({placement.dim}, split_factor={placement.split_factor})"
    if placement.is_shard():
        return f"Shard({placement.dim})"
    if placement.is_partial():
        return (
            f"{type(placement).__name__.lstrip('_')}({getattr(placement, 'norm_type', placement.reduce_op)})"
        )
    return "Replicate" if placement.is_replicate() else clipped(repr(placement))


def placements_text(tensor: Any) -> str:
    mesh = tensor.device_mesh
    texts = map(placement_text, tensor.placements)
    if mesh.ndim == 1 and not mesh.mesh_dim_names:
        return next(texts)
    return ", ".join(f"{text} over {name}" for text, name in zip(texts, dimension_names(mesh)))
