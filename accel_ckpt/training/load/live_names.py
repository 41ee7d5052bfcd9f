"""Saved weights under the names of a live model, whatever its library calls them on disk."""

from dataclasses import replace

from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.invert import before_export
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.view import ModelView


def under_live_names(model: LiveModel, view: ModelView) -> ModelView:
    """Its `missing` also lists what the library never saves, such as an adapter's base.

    Safe on one rank alone, after `index_on_all_ranks`.
    """
    known = model.index.shapes
    if all(
        known.get(name) == tensor.shape or (name in model.tensors and name not in known)
        for name, tensor in view.weights.items()
    ):
        return view
    if getattr(model.bare, "hf_quantizer", None) is not None and not save_rules.has_adapters(model.bare):
        return view  # It has no export plan.
    plan = save_rules.plan_of(model.bare, model.index)
    saved = {name for source in plan.sources for name in model.names_of(source)}
    renamed = before_export(plan, view)
    if renamed.weights.keys() == view.weights.keys() and not saved <= view.weights.keys():
        return renamed
    return replace(renamed, missing=[*view.missing, *(name for name in known if name not in saved)])
