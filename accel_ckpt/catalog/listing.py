"""Finding the checkpoints in a folder. It reads names, manifests and scores, and nothing else."""

import os

import xxhash

from accel_ckpt.catalog.entry import Entry, is_the_only_tag, without_frames
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError
from accel_ckpt.formats.names import (
    AUTOMATIC_FOLDER,
    CLOSING_FILES,
    LIGHTNING_SUFFIX,
    STOCK_FOLDER,
    TRAINER_STATE,
)
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.location import LocalPath, Location, is_closed, read_ahead
from accel_ckpt.store.folder import MANIFEST, STAGING, Form, form_by_names, manifest_in
from accel_ckpt.store.run_folder import DAMAGED, NAMED_AUTOMATICALLY
from accel_ckpt.store.saved_over import is_saved_over
from accel_ckpt.store.scores import read_scores, score_files


def read_entry(folder: Location, earlier: Entry | None = None, may_skim: bool = False) -> Entry | None:
    """None if the folder is no checkpoint. If the manifest is the same as in `earlier`, it is not parsed again."""
    try:
        entry = _read(folder, earlier, may_skim)
    except CheckpointError as error:
        if not isinstance(folder, LocalPath):  # A server's outage must not pass for an empty run.
            raise
        is_named_as_one = NAMED_AUTOMATICALLY.fullmatch(folder.name) or os.path.lexists(folder.path / MANIFEST)
        entry = Entry(folder, Form.COMPLETE, error=without_frames(error)) if is_named_as_one else None
    if entry and isinstance(folder, LocalPath):
        entry.is_link = folder.path.is_symlink()
    return entry


def _read(folder: Location, earlier: Entry | None, may_skim: bool) -> Entry | None:
    names = folder.names()
    if not names and folder.name.endswith(LIGHTNING_SUFFIX) and folder.is_file():
        return Entry(folder, Form.STOCK)
    if (form := form_by_names(folder, names)) is None:
        return None
    entry = Entry(folder, form, names)
    if form is Form.COMPLETE:
        _read_manifest(entry, earlier, may_skim)
    if entry.manifest and is_saved_over(folder, entry.manifest, names):
        entry = Entry(folder, Form.STOCK, names)
    elif entry.manifest and entry.manifest.was_stock:
        entry = Entry(folder, Form.STOCK, names, cut_from_stock=entry.manifest, listed_size=entry.listed_size)
    if score_files(names):
        entry.scores = read_scores(folder, entry.save_id)
    _ = entry.version  # Fills its cached properties now, so that it describes the folder as it was listed.
    return entry


def _read_manifest(entry: Entry, earlier: Entry | None, may_skim: bool) -> None:
    from accel_ckpt.store.manifest import Manifest, text_of  # A stock run need not pay for pydantic's import.

    file = manifest_in(entry.folder) if STAGING in entry.names else entry.folder / MANIFEST
    if may_skim and not (earlier and earlier.digest) and (head := Manifest.skim(file)):
        entry.manifest = head
        return
    try:
        text = text_of(file)
        entry.digest = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
        if earlier and earlier.manifest and earlier.digest == entry.digest:
            entry.manifest, entry.listed_size = earlier.manifest, earlier.listed_size
            return
        entry.manifest = Manifest.from_text(text, file)
    except (DamageError, UnsupportedError) as error:
        entry.error = without_frames(error)
        return
    entry.listed_size = sum(record.size for record in entry.manifest.files.values())
    entry.manifest.files.clear()  # They would be most of what a job remembers, and of what its ranks exchange.


def is_listed(name: str) -> bool:
    return not name.startswith(".") and name != "lost+found"


def entries_in(run: Location) -> list[Entry]:
    folders = [run / name for name in run.names() if is_listed(name)]
    read_ahead(read_entry, folders)
    return [entry for folder in folders if (entry := read_entry(folder))]


def with_automatic_folder(run: Location, listed: list[Entry]) -> list[Entry]:
    """Adds the checkpoints in Accelerate's automatic `checkpoints` subfolder, unless `run` has numbered ones itself."""
    numbered = (e for e in listed if e.names and e.is_named_by_progress and e.number >= 0)
    if any(e.form is not Form.INCOMPLETE for e in numbered) or any(e.name == AUTOMATIC_FOLDER for e in listed):
        return listed
    return [*entries_in(run / AUTOMATIC_FOLDER), *listed]


def list_run(folder: Location) -> list[Entry]:
    """The checkpoints in a run's folder; or the folder itself, if it is a single checkpoint."""
    below, itself = with_automatic_folder(folder, entries_in(folder)), read_entry(folder)
    if itself is None:
        return below
    if itself.is_named_automatically:  # Whatever has been copied into it.
        return [itself]

    def is_part(name: str) -> bool:
        """Whether a subfolder is part of this checkpoint, as Accelerate's and Trainer's DeepSpeed tags are."""
        if name.startswith("global_step"):
            return not {MANIFEST, TRAINER_STATE}.isdisjoint(itself.names)
        if name.endswith(LIGHTNING_SUFFIX):
            return not {MANIFEST, *CLOSING_FILES}.isdisjoint(itself.names)
        if is_the_only_tag(folder.name, name):
            return True
        return bool(STOCK_FOLDER.fullmatch(name)) or name in ("optim", "optimizer", *roles_in(folder, [name]))

    return [entry for entry in below if not is_part(entry.name)] or [itself]


def set_aside_in(home: Location) -> list[Entry]:
    return entries_in(home / DAMAGED) if DAMAGED in home.names() and not is_closed(home / DAMAGED) else []
