"""For a checkpoint that has no digests: makes them from its files, through our readers."""

from collections.abc import Iterator

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.dtypes import BY_NAME, bytes_of, is_castable, name_of
from accel_ckpt.export.hf.torch_tensors import dtype_name, numpy_dtype, to_torch
from accel_ckpt.location import BLOCK
from accel_ckpt.tiles import part_of
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import BUFFER, MASTER, ROUNDED, WEIGHT, Inventory, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.load import recovered
from accel_ckpt.training.load.compare import readable_view, view_by_name
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Digest, Part, Span
from accel_ckpt.view import LazyTensor, ModelView, cast


def measure_files(plan: LoadPlan, inventory: Inventory) -> tuple[proof.Parts, dict[Key, Digest | float]]:
    """Each rank reads the spans that it holds. Slots are also listed whole, so that one which was dropped shows."""
    parts: proof.Parts = []
    values: dict[Key, Digest | float] = {}
    checkpoint = plan.checkpoint.open()
    for model in plan.models:
        if model.name not in plan.sources:
            continue
        saved = checkpoint.models.get(plan.names[model.name])
        if saved is None or plan.options.weights_alone:
            view: ModelView | None = view_by_name(model, saved, plan)
            saved = None  # No library has loaded a working copy or a rank's own buffer from it.
        else:
            is_own = len(plan.models) == 1 or bool(saved.listed[1])  # Stock does not say whose an optimizer is.
            view = readable_view(model, saved, is_own and len(model.optimizers) < 2) or readable_view(model, saved)
            view = view and view.renamed(plan.renamed[model.name])
        if view is None:
            continue
        if view.optimizer and view.optimizer.opaque:  # Any slot may lie inside those, as bitsandbytes' do.
            view.optimizer = None
        view.optimizer = recovered.usable_part(model, view.optimizer, plan.checkpoint)
        values |= _listed_slots(model.name, view)
        for key, span in inventory.spans:
            if key.model == model.name and key.rank is None and dtype_name(span.holder.dtype) in BY_NAME:
                parts += _parts_in(view, model, saved, key, span)
    return parts, values


def _listed_slots(model: str, view: ModelView) -> dict[Key, Digest | float]:
    """The step counts, and for each slot a placeholder that only says that the files have it."""
    values: dict[Key, Digest | float] = {}
    if view.optimizer is None:
        return values
    for name, scalars in view.optimizer.scalars.items():
        step = scalars.get("step")
        if step is not None:
            values[Key(model, "step", name)] = float(step.read()[0] if isinstance(step, LazyTensor) else step)
    for name, slots in view.optimizer.slots.items():
        for slot, tensor in slots.items():
            values[Key(model, slot, name)] = Digest("", tensor.numel, 0)
    return values


def _parts_in(
    view: ModelView, model: LiveModel, saved: SavedModel | None, key: Key, span: Span
) -> Iterator[tuple[Key, Part]]:
    dtype, name = numpy_dtype(span.holder.dtype), model.find(view, key.name)
    if key.role not in (WEIGHT, BUFFER, MASTER):
        tensor = view.optimizer.slots.get(key.name, {}).get(key.role) if view.optimizer else None
    else:
        tensor = view.weights[name] if name else None
    if tensor is None or tensor.numel != span.whole_numel or (key.role == MASTER and tensor.dtype != dtype):
        return
    files = saved.zero_shards if saved else None
    if key.role == BUFFER and files and files.is_partitioned:  # Each rank has loaded its own, and the view has one.
        return
    yield key, measure_stored(tensor, span)
    # Below stage 3, the weight that the model runs with is loaded apart from its master.
    working = (files.model_state["module"] or {}).get(name) if files and key.role == WEIGHT else None
    if isinstance(working, LazyTensor) and working.numel == span.whole_numel and working.dtype != tensor.dtype:
        yield key._replace(role=ROUNDED), measure_stored(working, span)


def measure_stored(tensor: LazyTensor, span: Span) -> Part:
    dtype, crc, stop = numpy_dtype(span.holder.dtype), 0, span.start + span.count
    if not (tensor.dtype == dtype or (is_castable(tensor.dtype) and is_castable(dtype))):
        return Part(name_of(tensor.dtype), span.numel, span.start, span.count, 0)
    if span.placement:
        held = to_torch(cast(part_of(tensor, span.placement), dtype).read(span.start, stop))
        return digests.measure(span._replace(holder=held, offset=0))
    for start in range(span.start, stop, BLOCK // 4):
        crc = digests.linear_crc(bytes_of(cast(tensor, dtype).read(start, min(start + BLOCK // 4, stop))), crc)
    return digests.part_of(span, crc)
