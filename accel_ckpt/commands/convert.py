"""`convert`: any checkpoint's weights as a folder that `from_pretrained` loads."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.predecessors import last_checkpoints
from accel_ckpt.checkpoint import checks, finite
from accel_ckpt.checkpoint.companions import ADAPTER_CONFIG, MODEL_CARD, has_weights
from accel_ckpt.checkpoint.contents import open_exactly
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.dtypes import parse_dtype
from accel_ckpt.errors import UsageError, escape, first_few, require_positive, unless_damaged
from accel_ckpt.export.lora.merge import Merger
from accel_ckpt.export.of_checkpoint import ExportOptions, export_of, export_of_mean
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import ADAPTER_STEM, OUTSIDE_ADAPTER, Content, ExportPlan
from accel_ckpt.export.rename import Renaming
from accel_ckpt.formats.names import LORA_STEM, STOCK_FILE, TRAINER_STATE
from accel_ckpt.formats.records import records_of
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import Location, relative_to
from accel_ckpt.progress import progress
from accel_ckpt.store.folder import Form, form_of, read_manifest
from accel_ckpt.store.output import output_at, require_a_folders_name, weights_files_in
from accel_ckpt.store.remote.addresses import Address, locate, real_path
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY
from accel_ckpt.view import ModelView


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote.

    Attributes:
        source: Where the weights were read from, after a checkpoint and a model had been chosen.
        path: The folder that was written.
        tensors: The number of tensors in it.
        bytes: Their size, without headers, configs and tokenizer files.
        notes: What was chosen and what the output lacks, and any weights that hold NaN or Inf.
    """

    source: str
    path: str
    tensors: int
    bytes: int
    notes: tuple[str, ...]


def convert(
    source: Address,
    destination: Address,
    *,
    dtype: object = None,
    to: Literal["hf", "universal"] = "hf",
    model: str | None = None,
    config: Address | None = None,
    rename: Address | None = None,
    force: bool = False,
    tag: str | None = None,
    max_shard_size: int | str | None = None,
    exclude_frozen_parameters: bool = False,
    merge_lora: bool = False,
    base: Address | None = None,
    average: int | None = None,
) -> Conversion:
    """Writes a checkpoint's weights as a safetensors folder that `from_pretrained` loads.

    The weights are streamed, on the CPU and in one process. The model's tokenizer, code and other own files are
    copied along, and a note names the unknown ones. With a config, the weights are as `save_pretrained` would write
    them. Without one, the tensors keep the model's own names. torch is imported only to apply a config that
    accel_ckpt did not save, or to compute a tensor.

    Args:
        source: A checkpoint, a run's folder (for its newest complete checkpoint), a model's folder, a weights file,
            or the URL of one of these.
        destination: A folder, a bucket's URL or `hf://org/name`. It is made if need be, a repository as a private one,
            and other files in it stay.
        dtype: float32, bfloat16 or float16, as a name or a torch dtype. By default each weight gets the type that
            it trained in. Integers and 8-bit floats are never cast.
        to: "hf", or "universal" for DeepSpeed's universal checkpoint, which also holds the optimizer's state. With
            that, only `model`, `tag` and `force` apply.
        model: The name of the model to convert, if the checkpoint has several.
        config: The model's folder, config file or name on the Hub, if the checkpoint has no config.
        rename: A JSON file that maps name patterns to new names, such as `{"blocks.*": "model.layers.*"}`. A list of
            names splits a tensor by rows, and null drops it.
        force: Whether to replace an earlier output in `destination`.
        tag: The DeepSpeed tag to read, such as "global_step500", if the folder has several.
        max_shard_size: The most that one file may hold, in bytes or as "5GB". By default as in `save_pretrained`.
        exclude_frozen_parameters: Whether to write the trained weights alone, without a config.
        merge_lora: Whether to merge the checkpoint's LoRA adapter into its base and write a whole model, as PEFT's
            `merge_and_unload` and `save_pretrained` would.
        base: With `merge_lora`, the base's folder or name on the Hub. By default the checkpoint's own frozen weights,
            or else the model that the adapter's config names.
        average: The number of checkpoints whose mean is written: that of `source` and those before it in its run.
            With `merge_lora`, it is the mean of the merged models.

    Returns:
        A `Conversion`. Read its `notes`: they say so if the folder lacks a config or a tokenizer.

    Raises:
        UsageError: An argument is wrong, `source` holds no checkpoint or too few, or `model` is needed.
        DamageError: A file is missing, cut short or fails its checksum, or a checkpoint to average holds NaN or Inf.
        UnsupportedError: The layout cannot be converted, the weights do not fit `config`, the adapter cannot be merged
            into this base, or the checkpoints to average differ in their tensors.
        CheckpointError: Frozen weights were not saved, `destination` holds an earlier output, or a file cannot be
            read or written. The errors above derive from it.

    Example:
        >>> done = accel_ckpt.convert("run/checkpoint-500", "exported", dtype="bfloat16")
        >>> model = transformers.AutoModelForCausalLM.from_pretrained(done.path)
    """
    target = locate(destination)
    dtype_name = None if dtype is None else parse_dtype(dtype).name
    shard_bytes = None if max_shard_size is None else _parse_size(max_shard_size)
    if to not in ("hf", "universal"):
        raise UsageError(f"--to is hf or universal, not '{escape(to)}'.")
    if average is not None:
        require_positive("average", average, int)
    only_for_hf = (dtype, config, rename, max_shard_size, exclude_frozen_parameters, merge_lora, base, average)
    if to == "universal" and any(only_for_hf):
        raise UsageError("A universal checkpoint keeps its names and precision: only --model, --tag and --force apply.")
    if base is not None and not merge_lora:
        raise UsageError("--base names the model that an adapter is merged into. Add --merge-lora.")
    if merge_lora and exclude_frozen_parameters:
        raise UsageError("A merged model is mostly frozen weights. Drop --exclude-frozen-parameters or --merge-lora.")
    if merge_lora and (target / ADAPTER_CONFIG).is_file():
        raise UsageError(
            f"{escape(target)} holds an adapter, which from_pretrained would apply on top of the merged model. "
            "Name a new folder."
        )
    count = average or 1
    merger = Merger(base, dtype_name, from_masters=bool(dtype_name) or count > 1) if merge_lora else None
    renaming = None if rename is None else Renaming(rename)
    options = ExportOptions(dtype_name, config, renaming, exclude_frozen_parameters, merger)

    checkpoint = find_checkpoint(source, tag)
    require_a_folders_name(target, destination, checkpoint.path if to == "universal" else None)
    saved, notes = checkpoint.model(model), list[str]()
    if to == "universal":
        checks.sound_view(checkpoint, saved)
        return _to_universal(checkpoint, saved, target, force)
    if count > 1:
        checkpoints = last_checkpoints(checkpoint, count)  # Their handles last until the output is written.
        (plan, weights), watched = export_of_mean(checkpoints, model, options, notes), list[finite.FiniteCheck]()
    else:
        plan, weights, watched = export_of(Origin(checkpoint, saved), options, notes)
    plan = replace(plan, shard_bytes=shard_bytes or plan.shard_bytes, files=_files_for(target, plan, checkpoint))
    sizes = [tensor.nbytes for tensor in plan.tensors(weights)]
    outdated = partial(_outdated, plan, weights)
    with output_at(target, outdated, force) as staging, progress("Converting", sum(sizes)) as advance:
        plan.write(weights, staging, advance, saved.location)
    if not merger:
        notes += map(str, finite.problems_of(watched))
    elif not_finite := [tensor.name for tensor in watched if tensor.found is not None]:
        notes.append(f"The merged model has NaN or Inf in {first_few(not_finite)}. Check the adapter and its base.")
    return Conversion(str(saved.location), str(target), len(sizes), sum(sizes), tuple(notes))


def _files_for(target: Location, plan: ExportPlan, checkpoint: SavedCheckpoint) -> dict[str, Content]:
    """The plan's files, except the target's own model card, and any that would be copied onto itself."""
    place, files = real_path(target), dict[str, Content]()
    is_in_place, is_left_over = real_path(checkpoint.folder) == place, form_of(target) is Form.INCOMPLETE
    for name, content in plan.files.items():
        is_its_own = (name == MODEL_CARD and not is_left_over) or (is_in_place and has_weights(name))
        if is_its_own and (target / name).is_file():
            continue
        if isinstance(content, Location):
            source = real_path(str(content).removesuffix(name) or ".")
            if place.is_relative_to(source) and (source / name).is_relative_to(place):
                continue
        files[name] = content
    return files


def _to_universal(checkpoint: SavedCheckpoint, saved: SavedModel, target: Location, force: bool) -> Conversion:
    from accel_ckpt.export.universal import ENTRIES, Universal

    def outdated(folder: Location) -> list[str]:
        if is_tag_folder(folder) and not (folder / "latest_universal").is_file():
            raise UsageError(f"{escape(folder)} holds a DeepSpeed checkpoint, which must stay. Name a new folder.")
        return [name for name in folder.files() if name.partition("/")[0] in ENTRIES]

    universal = Universal(saved)
    size = sum(tensor.nbytes for tensor in universal.tensors.values())
    with output_at(target, outdated, force) as staging, progress("Converting", size) as advance:
        universal.write(staging, advance)
    notes = (*checkpoint.notes, *universal.warnings())
    return Conversion(str(saved.location), str(target), len(universal.tensors), size, notes)


def _outdated(plan: ExportPlan, view: ModelView, folder: Location) -> list[str]:
    """The files in `folder` that the output replaces. Raises if a checkpoint needs any of them."""
    beside = list(plan.files)
    if plan.stem in (ADAPTER_STEM, LORA_STEM):
        beside.append(OUTSIDE_ADAPTER)
    names = [name for name in beside if (folder / name).is_file() or (folder / name).is_dir()]
    names += [str(Path(below, name)) for below in plan.outputs for name in weights_files_in(folder / below, plan.stem)]
    if not names:
        return []
    # Fragments lie in .pt files, which no output replaces.
    sources = [tensor for tensor in view.weights.values() if not tensor.count_fragments()]
    read = {real_path(file) for file in {str(record.file) for record in records_of(sources)}}
    owned = _files_of_checkpoint(folder)
    if needed := [name for name in names if name in owned or real_path(folder / name) in read]:
        raise UsageError(
            f"Converting into {escape(folder)} would replace the checkpoint's own {first_few(needed)}. "
            "Name a new folder."
        )
    return names


def _files_of_checkpoint(folder: Location) -> set[str]:
    """Empty if the folder is no checkpoint. A run's folder may have a trainer_state.json too, and is none."""
    if form_of(folder) is Form.COMPLETE:
        return set(read_manifest(folder).files)
    names = folder.names()
    has_state = any(STOCK_FILE.fullmatch(name) for name in names if name != TRAINER_STATE)
    if not (has_state or (TRAINER_STATE in names and NAMED_AUTOMATICALLY.fullmatch(real_path(folder).name))):
        return set()
    found = unless_damaged(lambda: open_exactly(folder))
    return {relative_to(folder, model.location) for model in (found.models.values() if found else ())}


def _parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise UsageError(f"'{escape(size)}' is not a shard size. Write it as 5GB or 500MB.")
    unit: int = (1024 if match[3] else 1000) ** (" KMGT".index(match[2] or " "))
    return max(int(float(match[1]) * unit), 1)
