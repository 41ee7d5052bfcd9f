"""The checkpoints that came before one in its run."""

from accel_ckpt.checkpoint.find import find_checkpoint
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.formats.zero.files import ZeroFiles, is_tag_folder
from accel_ckpt.location import Location
from accel_ckpt.store.folder import State
from accel_ckpt.store.run_folder import RunEntry, list_run, number_in


def last_checkpoints(last: SavedCheckpoint, count: int) -> list[SavedCheckpoint]:
    """`last` and the `count - 1` before it, oldest first. Each has its lease."""
    if count == 1:
        return [last]
    tag = _bare_tag(last)
    earlier = _tags_before(tag) if tag else _folders_before(last)
    if len(earlier) < count - 1:
        names = first_few([*(folder.name for folder in earlier), checkpoint_name(last)], 10)
        raise UsageError(
            f"--average {count} needs {count} checkpoints, but {escape((tag or last.folder).parent)} has "
            f"{len(earlier) + 1} up to this one: {names}. Average fewer."
        )
    return [*(find_checkpoint(folder) for folder in earlier[1 - count :]), last]


def checkpoint_name(checkpoint: SavedCheckpoint) -> str:
    return (_bare_tag(checkpoint) or checkpoint.folder).name


def _bare_tag(checkpoint: SavedCheckpoint) -> Location | None:
    """Its tag's folder, if the run is a folder of tags, as DeepSpeed itself writes one."""
    if checkpoint.manifest or len(checkpoint.models) != 1:
        return None
    tag = next(iter(checkpoint.models.values())).location
    if not tag.is_dir() or tag.name.startswith("pytorch_model") or not is_tag_folder(tag):
        return None
    return tag if len(_tags_in(tag.parent)) > 1 else None


def _tags_in(folder: Location) -> list[Location]:
    return [folder / name for name in folder.names() if not name.startswith(".") and is_tag_folder(folder / name)]


def _tags_before(last: Location) -> list[Location]:
    def step_of(tag: Location) -> int:
        recorded = None if tag.name.startswith("global_step") else ZeroFiles(tag).model(0).step
        return number_in(tag.name) if recorded is None else recorded

    by_step, end = {step_of(tag): tag for tag in _tags_in(last.parent)}, step_of(last)
    return [by_step[step] for step in sorted(by_step) if step < end]


def _folders_before(last: SavedCheckpoint) -> list[Location]:
    run = last.folder.parent
    entries = [entry for entry in list_run(run) if entry.state is not State.INCOMPLETE]
    names = [entry.name for entry in entries]
    if last.folder.name not in names or str(last.path) != str(last.folder):
        raise UsageError(
            f"{escape(last.path)} is not one of a run's checkpoint folders, so --average finds none before it. "
            "Give the run's folder or a checkpoint's, and --model if it has several."
        )
    end = entries[names.index(last.folder.name)]
    before = _on_its_line(run, entries, end)
    # A stock folder with another kind of name, such as `best`, has no known place in the run.
    before = [entry for entry in before if (entry.manifest and end.manifest) or entry.series == end.series]
    # One step may have been saved under two names, and must count once.
    by_step = {entry.manifest.step if entry.manifest else entry.name: entry for entry in [*before, end]}
    return [entry.folder for entry in before if by_step[entry.manifest.step if entry.manifest else entry.name] is entry]


def _on_its_line(run: Location, entries: list[RunEntry], end: RunEntry) -> list[RunEntry]:
    """Those before `end`, without any that a rollback or a resume from an earlier one has left behind."""
    before = entries[: entries.index(end)]
    if not any(entry.manifest for entry in entries):
        return before  # A stock run need not pay for pydantic's import.
    from accel_ckpt.store.lineage import Line, line_in

    line = line_in(run, entries)
    if not line.holds(end):
        line = Line.ending_in(end.manifest) if end.manifest else Line()
    return list(filter(line.holds, before))
