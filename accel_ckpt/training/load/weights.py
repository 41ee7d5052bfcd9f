"""Loads weights alone, from anything that our readers open, by the steps of any load."""

from dataclasses import replace

import torch

from accel_ckpt.store.remote.addresses import Address, is_url
from accel_ckpt.training.backends.inventory import Inventory
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Config
from accel_ckpt.training.load import prove
from accel_ckpt.training.load.apply import load_model, load_rest
from accel_ckpt.training.load.compare import plan_load
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import verify_weights

WEIGHTS_ALONE = LoadOptions(weights_alone=True, with_optimizer=False, with_schedule=False, requires_base=False)


def load_weights(
    source: Address,
    models: list[LiveModel],
    cluster: Cluster,
    config: Config,
    options: LoadOptions = WEIGHTS_ALONE,
    lone_parameters: dict[str, torch.Tensor] | None = None,
) -> LoadPlan:
    """A collective. The models that the plan has no source for are left as they are."""
    options = replace(options, compares_base=not is_url(source))
    plan = plan_load(verify_weights(source, cluster), models, options, config)
    load_and_prove(plan, lone_parameters)
    return plan


def load_and_prove(plan: LoadPlan, lone_parameters: dict[str, torch.Tensor] | None = None) -> None:
    """A collective, for a load of models alone. No code of the user's takes part, so nothing excuses a difference."""
    cluster = plan.checkpoint.nodes.cluster
    loaded = replace(plan.with_models_afresh(), options=replace(plan.options, strict=True, has_hooks=False))

    def read() -> None:
        for model in plan.models:
            if model.name in plan.sources:
                load_model(model, plan)

    def measure() -> prove.Report:
        load_rest(loaded, lone_parameters or {})
        inventory = Inventory(is_after_load=True)
        for model in loaded.models:
            inventory.add_model(model)
        if plan.options.weights_alone:
            weights = [(key, span) for key, span in inventory.spans if not key.is_slot]
            inventory = Inventory(is_after_load=True, spans=weights)
        return prove.measure(loaded, inventory)

    cluster.agree("load_state", read)
    prove.on_all_ranks(loaded, measure)
