"""The rows of the table for libraries that are used beside torch."""

import weakref
from typing import Any

import torch

from pgworld.isolation import figure_tables
from pgworld.isolation.slots import Spread, empty_dict, once_imported, private, setting

_MODELING = "transformers.modeling_utils"
_MODELING_NAMES = (
    "PreTrainedModel.init_weights",
    "PreTrainedModel.tie_weights",
    "_is_quantized",
    "_is_ds_init_called",
)
_INITIALISERS = [
    f"{module.__name__}:{name}"
    for module in (torch.nn.init, torch.nn.modules.activation, torch.nn.modules.transformer)
    for name in vars(module)
    if name.endswith("_") and not name.startswith("_") and hasattr(torch.nn.init, name)
]


def _without_hydras_job(singletons: dict[type, Any]) -> dict[type, Any]:
    """Its stores of configurations and plug-ins stay shared."""
    of_a_job = ("GlobalHydra", "HydraConfig", "JobRuntime")
    return {kind: instance for kind, instance in singletons.items() if kind.__name__ not in of_a_job}


DECLARATIONS = [
    *(
        private(f"accelerate.state:{name}._shared_state", empty_dict, Spread.NOBODY, required=False)
        for name in ("PartialState", "AcceleratorState", "GradientState")
    ),
    *once_imported(
        "accelerate.big_modeling", "torch.nn:Module.register_parameter", "torch.nn:Module.register_buffer"
    ),
    *once_imported("transformers.initialization", "torch:linspace", *_INITIALISERS),
    *once_imported(_MODELING, *(f"{_MODELING}:{name}" for name in _MODELING_NAMES)),
    private("hydra.core.singleton:Singleton._instances", _without_hydras_job, Spread.NOBODY, required=False),
    private("matplotlib._pylab_helpers:Gcf.figs", figure_tables.new, Spread.NOBODY),
    setting("lightning_utilities.core.rank_zero:rank_zero_only.rank", required=False),
]
ON_USE = {
    "tqdm.std:tqdm.__new__": [
        private("tqdm.std:tqdm._instances", lambda _: weakref.WeakSet(), Spread.NOBODY)
    ],
}
