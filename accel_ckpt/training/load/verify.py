"""The checks before a load. They are split across ranks, and nothing live changes until all agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.find import find_checkpoint, open_named
from accel_ckpt.catalog.lineage import recorded_line
from accel_ckpt.catalog.listing import entries_in, read_entry
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, DamageError, Problem, UsageError, first_few
from accel_ckpt.formats.names import CLOSING_FILES
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MANIFEST, RUN_STATE, Form, form_of
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.model_info import DIGESTS, REST
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remains import Remains
from accel_ckpt.store.remote.addresses import Address, is_url
from accel_ckpt.store.remote.transfer import folder_for
from accel_ckpt.store.resaved import Resaved
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.frozen import differing_from_fingerprint
from accel_ckpt.training.load.repair import gather, refuse_half_written, settle_commits
from accel_ckpt.training.log import logger


@dataclass(frozen=True)
class VerifiedCheckpoint:
    """A checkpoint whose files have been checked."""

    folder: Path
    manifest: Manifest | None
    """Without its list of files, which is long and of no further use."""
    names: frozenset[str]
    """The checkpoint's entries at its top level."""
    world: int
    nodes: Nodes
    bad_frozen: dict[str, list[Problem]] = field(default_factory=dict)
    """Damage to frozen models, which is harmless where the job has the same weights already, or no such model."""
    replaced: dict[str, Resaved] = field(default_factory=dict)
    """The models whose weights the user has saved again."""
    handle: ReadHandle | None = None
    """Keeps another job's retention away while this is loaded."""
    skip_steps: int = 0
    """The number of steps whose batches are skipped after a rollback to this checkpoint."""
    found: SavedCheckpoint | None = None
    """For weights alone, which may be one file or lie at a URL. For a URL, `folder` is where a download would go."""
    remains: Remains | None = None
    """If `recover` wrote it, and could not make it whole."""
    remote_rest: Location | None = None
    """For weights alone from a URL: the file with what the library's files left out, if there is one."""

    def has_lost(self, name: str) -> bool:
        """Whether the job is to go on without this file. A stock checkpoint does not say which it had."""
        if self.remains is None:
            return False
        return name in self.remains.lost_files or not (self.manifest or name in self.names)

    @property
    def path(self) -> Location:
        """For messages."""
        return self.found.path if self.found else LocalPath(self.folder)

    @cached_property
    def digests(self) -> proof.Digests | None:
        """Under the saved names. Stock tools and the first release record none."""
        return proof.Digests.read(LocalPath(self.folder / DIGESTS)) if self.has(DIGESTS) else None

    def open(self) -> SavedCheckpoint:
        return self.found or open_saved(self.folder)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around code that opens its files by path. If it was saved again meanwhile, that is the error to raise."""
        try:
            yield
        finally:
            if self.handle:
                self.handle.require_same()

    def has(self, name: str) -> bool:
        """For our own files below the top level."""
        return self.manifest is not None and name.partition("/")[0] in self.names and (self.folder / name).is_file()

    def require(self, names: list[str]) -> None:
        if lacking := [name for name in names if name not in self.names]:
            advice = "The save did not finish, or the job that made it prepared other objects. Use another checkpoint."
            problems = [Problem(str(self.folder / name), "is missing", advice) for name in lacking]
            raise DamageError(*checks.with_way_on(SavedCheckpoint(LocalPath(self.folder), {}), problems))


def open_saved(folder: Path) -> SavedCheckpoint:
    location = LocalPath(folder)
    found = open_named(location)
    if found is None or not (found.is_whole_folder or _is_a_lone_tag(found)):
        if found is None and form_of(location):  # Its weights are lacking, or a save hook took them.
            return SavedCheckpoint(location, {})
        inside = [entry.name for entry in entries_in(location)]
        hint = f" It holds the checkpoints {first_few(inside)}: name one, or call resume()." if inside else ""
        raise UsageError(f"{folder} is not a checkpoint.{' Name the folder above it.' if found else hint}")
    if found.manifest and found.manifest.weights_only:
        raise checks.only_weights(folder)
    return found


def _is_a_lone_tag(found: SavedCheckpoint) -> bool:
    """Whether DeepSpeed has saved it by itself, and not as a part of Accelerate's or Trainer's checkpoint."""
    is_part = found.manifest or not CLOSING_FILES.isdisjoint(found.folder.parent.names())
    return is_tag_folder(found.folder) and not is_part


def verify(folder: Path, models: list[LiveModel], cluster: Cluster) -> VerifiedCheckpoint:
    """Raises DamageError on all ranks, unless the files are sound or the job does not need the bad ones."""
    nodes = find_nodes("load_state", folder, cluster)
    disk.reveal(folder)
    if not nodes.each("load_state", folder.is_dir, any):
        raise UsageError(f"Tried to find {folder} but the folder does not exist.")
    settle_commits("load_state", nodes, [folder])  # DeepSpeed and torch open files by their final paths.
    refuse_half_written(nodes, folder)
    gather(nodes, folder)
    handle = ReadHandle(LocalPath(folder))
    try:
        return replace(_check(folder, models, cluster, nodes), handle=handle)
    except BaseException:
        handle.release()  # The traceback would hold it, and keep retention away until the collector runs.
        raise


def verify_weights(source: Address, cluster: Cluster) -> VerifiedCheckpoint:
    """As `verify`, for anything that our readers open. An optimizer's own files are not needed, and may be damaged."""

    def split_folder() -> Path | None:
        found = None if is_url(source) else find_checkpoint(source)
        return Path(str(found.folder)) if found and found.manifest and found.manifest.nodes else None

    if folder := cluster.on_first("load_state", split_folder):
        gather(find_nodes("load_state", folder, cluster), folder, everything=True)
    saved = cluster.together("load_state", lambda: find_checkpoint(source))
    manifest = saved.manifest

    def check_own_share() -> str:
        unneeded = {part.path for part in manifest.optimizers} if manifest else set()
        files = checks.files_to_check(replace(saved, is_whole_folder=not saved.models))
        needed = sorted(name for name in files if name.partition("/")[0] not in unneeded)
        problems = checks.check_files(saved, needed[cluster.rank :: cluster.world]).problems
        if not problems:
            problems = [problem for model in saved.models.values() for problem in model.problems()]
        if problems:
            raise DamageError(*checks.first_for_each_file(problems))
        return str(manifest.id) if manifest else saved.folder.name

    def judge(saves: list[str]) -> None:
        if len(set(saves)) > 1:
            raise CheckpointError(f"The ranks found different saves at {saved.path}. Name one checkpoint's folder.")
        for note in saved.notes:
            logger.info(note)

    cluster.agree("load_state", check_own_share, judge)
    nodes = Nodes(cluster, [list(range(cluster.world))])  # Every rank can read all of it by now.
    if is_url(source):  # It lists no names, so that no pickle from there is executed.
        rest = saved.folder / REST if manifest and REST in manifest.files else None
        place = folder_for(source)
        return VerifiedCheckpoint(place, manifest, frozenset(), cluster.world, nodes, found=saved, remote_rest=rest)
    names = frozenset(saved.folder.names())
    return VerifiedCheckpoint(Path(str(saved.folder)), manifest, names, cluster.world, nodes, found=saved)


def _check(folder: Path, models: list[LiveModel], cluster: Cluster, nodes: Nodes) -> VerifiedCheckpoint:
    def join(by_node: list[dict[int, list[str]]]) -> dict[int, list[str]]:
        return {rank: names for of_node in by_node for rank, names in of_node.items()}

    shares = nodes.each("load_state", lambda: _share_out(folder, nodes), join)

    def check_own_share() -> tuple[list[Problem], list[str]]:
        checkpoint = open_saved(folder)
        problems = checks.check_files(checkpoint, shares[cluster.rank]).problems
        return problems, checkpoint.checker.changed if checkpoint.manifest else []

    fields = cluster.agree("load_state", check_own_share, lambda found: _judge(folder, found))
    verified = VerifiedCheckpoint(folder, nodes=nodes, **fields)
    for name, problems in verified.bad_frozen.items():
        model = next((model for model in models if model.name == name), None)
        if model is None:  # The plan raises if a model of another name takes it.
            continue
        if differing_from_fingerprint(folder, name, model, cluster, exactly=True) != []:
            raise DamageError(*problems)
        if cluster.rank == 0:
            logger.warning(f"{problems[0]}\nGoing on all the same: this job's '{name}' has the very weights saved.")
    return verified


def _share_out(folder: Path, nodes: Nodes) -> dict[int, list[str]]:
    """Which of this node's ranks checks which files."""
    checkpoint = open_saved(folder)
    shares: dict[int, list[str]] = {rank: [] for rank in nodes.own}
    loads = dict.fromkeys(nodes.own, 0)
    for name, size in sorted(checks.files_to_check(checkpoint).items(), key=lambda item: -item[1]):
        if not nodes.is_split or (folder / name).exists():
            writer = checkpoint.manifest.files[name].rank if checkpoint.manifest else 0
            # A rank checks what it will load, which then lies in its own machine's page cache.
            rank = writer if writer and writer in loads else min(loads, key=loads.__getitem__)
            shares[rank].append(name)
            loads[rank] += size
    return shares


def _judge(folder: Path, found: list[tuple[list[Problem], list[str]]]) -> dict[str, Any]:
    """Raises if the checkpoint is damaged. Else returns the fields of `VerifiedCheckpoint` that all ranks share."""
    checkpoint = open_saved(folder)
    manifest = checkpoint.manifest
    problems = [problem for share, _ in found for problem in share] + checks.check_completeness(checkpoint)
    problems = checks.first_for_each_file(problems)
    frozen = {}
    if manifest and manifest.layout != "deepspeed":  # There the files also hold the script's client state.
        frozen = {m.name: folder / m.path for m in manifest.models if m.path and m.is_frozen}
    bad_frozen = {name: [p for p in problems if Path(p.file).is_relative_to(path)] for name, path in frozen.items()}
    if len(problems) > sum(map(len, bad_frozen.values())):
        raise DamageError(*checks.with_way_on(checkpoint, problems))
    if manifest:
        names = {name.partition("/")[0] for name in (*manifest.files, *manifest.links)}
    else:  # Where a stock job has saved over ours, our data position is the older save's.
        names = set(checkpoint.folder.names()) - ({RUN_STATE} if (folder / MANIFEST).exists() else set())
    checks.check_files(checkpoint, [name for _, changed in found for name in changed])
    for note in checks.changes_in(checkpoint):
        logger.warning(note)
    resaved = {each.file: each for each in checkpoint.checker.resaved.values() if each} if manifest else {}
    replaced = {name: resaved[m.location.name] for name, m in checkpoint.models.items() if m.location.name in resaved}
    return {
        "replaced": replaced,
        "remains": checkpoint.remains,
        "manifest": manifest and manifest.model_copy(update={"files": {}}),
        "skip_steps": _skip_after(read_entry(LocalPath(folder)) or Entry(LocalPath(folder), Form.STOCK)),
        "names": frozenset(names),
        "world": manifest.world_size if manifest else checks.stock_world_size(checkpoint),
        "bad_frozen": {name: bad for name, bad in bad_frozen.items() if bad},
    }


def _skip_after(checkpoint: Entry) -> int:
    """The steps whose batches are skipped after a rollback to it.

    It warns if the checkpoint is abandoned: a script that takes the highest folder would undo a rollback unawares.
    """
    line = recorded_line(checkpoint)
    if line.lineage is None:
        return 0
    if not line.holds(checkpoint) and (not checkpoint.manifest or checkpoint.manifest.sequence < line.sequence):
        logger.warning(
            f"LOADING {checkpoint.folder}, WHICH THE RUN HAD ABANDONED. The next save undoes that. If the script takes "
            "the highest checkpoint by itself, stop it, and move the abandoned ones out of the run's folder."
        )
    return line.lineage.skips.get(checkpoint.key, 0)
