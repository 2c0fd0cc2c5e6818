"""Makes one rank's `DeviceMesh` unequal to another's, so that DTensor's caches keep their plans apart."""

from collections.abc import Callable
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.patching import Patches, find, is_imported

_MESH = "torch.distributed.device_mesh:DeviceMesh"
_CACHES = (
    "_redistribute:_gen_transform_infos.cache_clear",
    "_redistribute:_planner_cache.clear",
    "_collective_utils:MeshTopoInfo.build_from_mesh.cache_clear",
    "_sharding_prop:ShardingPropagator._propagate_tensor_meta_cached.cache_clear",
)


def _claim(mesh: Any) -> None:
    if state := current_state():
        mesh._thread_id = state.token
        if vars(mesh).get("_hash"):
            mesh._hash = None
            hash(mesh)


def _then_claim(original: Callable[..., None], mesh: Any, *args: Any, **kwargs: Any) -> None:
    original(mesh, *args, **kwargs)
    _claim(mesh)


def _set_state(mesh: Any, state: dict[str, Any]) -> None:
    vars(mesh).update(state)
    _claim(mesh)


def forget_meshes() -> None:
    """These caches have no limit, and would keep every closed world's meshes and groups."""
    if is_imported("torch.distributed.tensor"):
        for path in _CACHES:
            find(f"torch.distributed.tensor.{path}")()


def install(patches: Patches) -> None:
    patches.wrap(f"{_MESH}.__init__", _then_claim)
    # A mesh that was pickled must equal the meshes of the rank that loads it.
    if hasattr(find(_MESH), "__setstate__"):
        patches.wrap(f"{_MESH}.__setstate__", _then_claim)
    else:
        patches.set(find(_MESH), "__setstate__", _set_state)
