"""The plan that a save stored beside a model, which spares `convert` the model's libraries."""

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import DamageError, escape
from accel_ckpt.export.pieces import needs_torch
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.formats import limits
from accel_ckpt.store.model_info import STORED_PLAN


def stored_plan(model: SavedModel, notes: list[str]) -> ExportPlan | None:
    """Anyone may have written the file, so it only says which elements go into which tensor.

    It brings no files, and a plan that would run one of torch's operators is passed over.
    """
    if not (model.info and (file := model.info / STORED_PLAN).is_file()):
        return None
    try:
        limits.enforce(file, "bytes of JSON", file.size(), limits.TEXT_BYTES)
        plan = ExportPlan.from_json(file.read(0, file.size()), file)
    except DamageError as error:  # Such as a later release's.
        notes.append(f"{escape(file)} {error.problems[0].cause}, and was ignored.")
        return None
    if any(needs_torch(output) for named in plan.outputs.values() for output in named.values()):
        return None
    return plan.with_files({}, None)
