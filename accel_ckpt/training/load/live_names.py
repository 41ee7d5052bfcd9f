"""Saved weights under the names of a live model, whatever its library calls them on disk."""

from collections.abc import Collection
from dataclasses import replace

from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.invert import before_export
from accel_ckpt.export.plan import ADAPTER_STEM, OUTSIDE_ADAPTER
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.view import ModelView


def under_live_names(model: LiveModel, view: ModelView) -> ModelView:
    """Its `missing` also lists what the library never saves, such as an adapter's base.

    Safe on one rank alone, after `index_on_all_ranks`.
    """
    known = model.index.shapes

    def fits(name: str) -> bool:
        return known[name] == view.weights[name].shape if name in known else name in model.tensors

    if all(map(fits, view.weights)):
        return view
    if getattr(model.bare, "hf_quantizer", None) is not None and not save_rules.has_adapters(model.bare):
        return view  # It has no export plan.
    plan = save_rules.plan_of(model.bare, model.index)
    saved = {name for source in plan.sources for name in model.names_of(source)}
    renamed = before_export(plan, view)
    if renamed.weights.keys() == view.weights.keys() and not saved <= view.weights.keys():
        return renamed
    return replace(renamed, missing=[*view.missing, *(name for name in known if name not in saved)])


def with_adapters_files(saved: SavedModel) -> ModelView:
    """PEFT keeps further adapters in sub-folders, and we keep what trained beside them in a file of its own."""
    view, folder = saved.view(), saved.location.parent
    if not saved.location.name.startswith(ADAPTER_STEM):
        return view
    for name in folder.names():
        if name == OUTSIDE_ADAPTER:
            view.weights |= SavedModel(name, folder / name).view().weights
        elif (folder / name).is_dir() and (file := weights_file_in(folder / name)).startswith(ADAPTER_STEM):
            view.weights |= {f"{name}/{n}": t for n, t in SavedModel(name, folder / name / file).view().weights.items()}
    return view


def adapter_renaming(adapter: str, live: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Maps saved names to live ones, if the model's only `adapter` was saved under another name. Else it is empty."""
    places = {}
    for name in live:
        before, found, after = f"{name}.".rpartition(f".{adapter}.")
        if found:
            places[before, after] = name
    renaming, others = {}, set()
    for name in saved:
        parts = f"{name}.".split(".")
        for index, part in enumerate(parts):
            place = ".".join(parts[:index]), ".".join(parts[index + 1 :])
            if place in places:
                renaming[name] = places[place]
                others.add(part)
    return renaming if len(others) == 1 and adapter not in others else {}
