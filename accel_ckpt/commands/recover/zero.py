"""Rescuing a DeepSpeed engine: from its shards, from the other ranks' model files, and from its 16-bit weights."""

from functools import partial
from typing import Any

from accel_ckpt.commands.recover import optimizers
from accel_ckpt.commands.recover.archives import Archives, rewrite
from accel_ckpt.commands.recover.standing import INFERRED, LOST, LOWER_PRECISION, Rescue, Standing
from accel_ckpt.errors import DamageError, Kind, UnsupportedError, escape, unless_damaged
from accel_ckpt.formats.names import STATE_FILE
from accel_ckpt.formats.torch_archive.read import TorchFile
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.formats.zero.optimizer_file import loss_scale_in
from accel_ckpt.formats.zero.parallel import MOE, layout_of, signs_in
from accel_ckpt.formats.zero.shards import read_zero
from accel_ckpt.location import Location
from accel_ckpt.view import Groups, LazyTensor, ModelView, clean_names

_OF_THE_ENGINE = ("global_steps", "global_samples", "skipped_steps", "lr_scheduler", "dp_world_size")


def rescue_zero(folder: Location, archives: Archives, groups: Groups | None) -> Rescue:
    """`groups` names the optimizer's parameters, which a stage 0 checkpoint does not."""
    # Sound files that must not be used: steps are never mixed.
    archives.distrusted |= {p.file for p in ZeroFiles(folder).problems() if p.kind is Kind.MIXED_UP}
    files = ZeroFiles(folder, partial(_read, archives))
    if layout := next(iter(signs_in(folder.names())), None) or _recorded_layout(files):
        raise UnsupportedError(
            f"{escape(folder)} has DeepSpeed's {layout} layout, which recover cannot repair. `verify` names its "
            "damaged files: copy those again, or use another checkpoint."
        )
    held = {name: t for name, t in files.model_state["module"].items() if isinstance(t, LazyTensor)}
    try:
        view, fault = read_zero(files, groups), None
    except DamageError as error:
        if files.is_partitioned:
            raise
        view, fault = ModelView("", held), Standing(LOST, error.summary)
    if not (fault or files.is_partitioned or archives.has_checksum) and (conflict := files.step_conflict()):
        has_gaps = any(archives.standing_of(tensor).standing == LOST for tensor in view.weights.values())
        fault = Standing(LOST, conflict) if has_gaps else None  # Then all come from the model file, so from one step.
    rescue, clean = Rescue(), clean_names([*view.weights, *view.missing])
    for name, tensor in view.weights.items():
        found = fault or archives.standing_of(tensor)
        if found.standing == LOST and (spare := _spare(name, view, held, files, archives)):
            tensor, found = spare[0], Standing(spare[1].standing, f"{found.reason}; {spare[1].reason}")
        rescue.add(clean[name], None if found.standing == LOST else tensor, found.standing, found.reason)
    for name in view.missing:
        rescue.add(clean[name], None, LOST, "the checkpoint names it, but does not hold it")
    rescue.layout, rescue.is_frozen = view.format or "ZeRO", view.trained is False
    rescue.engine = _engine_state(files, archives)
    if fault is None:
        _plan_repairs(rescue, files, archives)
        rescue.optimizer = optimizers.rescue_view(view.with_clean_names().optimizer, archives.is_sound)
    return rescue


def _engine_state(files: ZeroFiles, archives: Archives) -> dict[str, Any]:
    state, optimizer = files.model_state, files.model_state.get("optimizer")
    if files.has_optimizer_shards:
        shard = unless_damaged(lambda: _read(archives, files.optimizer_file(0)))
        optimizer = shard.value["optimizer_state_dict"] if shard else None
    kept = {key: state.get(key) for key in _OF_THE_ENGINE} | loss_scale_in(optimizer or {})
    return {
        k: value for k, value in kept.items() if value is not None and optimizers.can_be_kept(value, archives.is_sound)
    }


def _recorded_layout(files: ZeroFiles) -> str | None:
    state = files.model_state
    if state.get("num_experts"):
        return MOE
    layout = layout_of(state, set())
    return str(layout) if layout.is_split or layout.nvme else None


def _peers(file: Location) -> list[Location]:
    kind = "optim" if "optim" in file.name else "model"
    matches = [match for name in file.parent.names() if (match := STATE_FILE.fullmatch(name)) and match[4] == kind]
    return [file.parent / match[0] for match in sorted(matches, key=lambda m: int(m[3] or 0)) if match[0] != file.name]


def _read(archives: Archives, file: Location) -> TorchFile:
    return archives.open(file, _peers(file)).loaded


def _spare(
    name: str, view: ModelView, held: dict[str, LazyTensor], files: ZeroFiles, archives: Archives
) -> tuple[LazyTensor, Standing] | None:
    """Another copy of a lost tensor. Below stage 3 the model file has each weight; at stage 3 each rank has buffers."""
    if not files.is_partitioned:
        if name not in held or (found := archives.standing_of(held[name])).standing == LOST:
            return None
        standing = found.standing if held[name].dtype.itemsize >= 4 or name in view.frozen else LOWER_PRECISION
        return held[name], Standing(standing, f"taken from the model file's {held[name].dtype} weights")
    if name not in view.buffers:
        return None
    for peer in _peers(files.model_file(0)):
        tensor = _read(archives, peer).value["module"][name]
        if archives.standing_of(tensor).standing != LOST:
            return tensor, Standing(INFERRED, f"taken from {peer.name}, whose copy of a buffer may differ")
    return None


def _plan_repairs(rescue: Rescue, files: ZeroFiles, archives: Archives) -> None:
    models = [files.model_file(rank) for rank in range(files.world if files.is_partitioned else 1)]
    optimizers = [files.optimizer_file(rank) for rank in range(files.world)] if files.has_optimizer_shards else []
    opened = {str(file): archives.open(file, _peers(file)) for file in (*models, *optimizers)}
    are_alike = not any(files.model(0).fragments)  # Only frozen weights make the ranks' model files differ.
    spare = next((opened[str(file)] for file in models if are_alike and opened[str(file)].is_whole), None)
    replaced = {str(file): spare for file in models if spare and not opened[str(file)].is_whole}
    if all(salvaged.is_whole for salvaged in (opened | replaced).values()) and not rescue.lost:
        damaged = {path: salvaged for path, salvaged in opened.items() if salvaged.records} | replaced
        rescue.repairs = {path: partial(rewrite, salvaged) for path, salvaged in damaged.items()}
