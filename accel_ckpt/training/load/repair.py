"""Before a load: completes interrupted commits, and brings each node the files that its ranks will open."""

import re
from collections.abc import Callable
from pathlib import Path

from accel_ckpt.errors import CheckpointError, DamageError, Problem
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk, leftovers
from accel_ckpt.store.checksums import may_be_removed
from accel_ckpt.store.folder import MANIFEST, STAGING, Form, form_of, read_manifest
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.run_folder import move_aside, number_in
from accel_ckpt.store.transaction import HIDDEN, take_over
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.peers import reading_across
from accel_ckpt.training.cluster.ranks import nothing
from accel_ckpt.training.log import logger

_OF_A_SPLIT_MODEL = re.compile(r"mp_rank_01|/layer_\d|/expp_rank_")
_OF_ONE_RANK = re.compile(r".*(?:zero_pp_rank_|random_states_|rng_state_|position_|loader_\d+_rank_|/rank_)(\d+)[._].*")


def settle_commits(action: str, nodes: Nodes, folders: list[Path], but_here: bool = False) -> None:
    """A crash can come between two nodes' commits. All had prepared by then, so the others follow the first.

    With `but_here`, this node only joins the meetings: it has found nothing staged, and has begun a new save since.
    """

    def settle() -> None:
        for folder in folders:
            leftovers.complete(folder, nodes.cluster.timeout, committed)

    committed: set[str] = set()
    if nodes.is_split:
        committed = nodes.union(action, lambda: filter(None, map(leftovers.committed_id, folders)))
    nodes.each(action, nothing if but_here else settle)


def refuse_half_written(nodes: Nodes, folder: Path) -> None:
    """Raises if its save did not finish, and clears it away: a script may take the highest number at every start."""
    if not nodes.each("load_state", lambda: _is_half_written(folder), all):
        return
    advice = "Another job is still writing it. Load the checkpoint before it, or wait."
    if outcome := nodes.each("load_state", lambda: _clear(folder), lambda outcomes: outcomes[0]):
        advice = f"It has been {outcome}. Start the job again, to load the checkpoint before it."
    raise CheckpointError(f"{folder} is incomplete: its save did not finish. {advice}")


def clear_half_written(run: Path) -> None:
    """Clears the run's highest checkpoint away if its save did not finish. It is no collective.

    One that is ready for its commit stays, since another node may have committed.
    """
    try:
        folder = run / max(reversed(LocalPath(run).names()), key=number_in, default="")
        if folder == run or not (folder / STAGING).is_dir() or leftovers.prepared_id(folder):
            return
        outcome = _clear(folder) if _is_half_written(folder) else None
        if outcome:
            logger.warning(f"{folder} was incomplete: its save did not finish. It has been {outcome}.")
    except (OSError, CheckpointError) as error:
        logger.warning(f"Could not look for a half-written checkpoint in {run}: {error}")


def _is_half_written(folder: Path) -> bool:
    names, is_numbered = LocalPath(folder).names(), number_in(folder.name) >= 0
    is_marked = form_of(LocalPath(folder)) is Form.INCOMPLETE
    is_left_over = HIDDEN.fullmatch(folder.name) or (is_numbered and (is_marked or not names))
    return bool(is_left_over) and folder.is_dir() and not folder.is_symlink()


def _clear(folder: Path) -> str | None:
    """Says what became of it. None if a job is still writing it."""
    if not leftovers.clear_if_idle(folder):
        return None
    return f"moved to {move_aside(folder, folder.parent)}" if folder.exists() else "cleared away"


def gather(nodes: Nodes, folder: Path, everything: bool = False) -> None:
    """A collective. Each node fetches the files that it lacks. Nodes may be new, or have come back in another order."""
    if nodes.is_split:
        with reading_across("load_state", nodes, folder) as (whole, elsewhere):
            _fetch_lacking(nodes, folder, whole, elsewhere, everything)


def _fetch_lacking(nodes: Nodes, folder: Path, whole: Location, elsewhere: dict[str, int], everything: bool) -> None:
    local = LocalPath(folder)

    def agreed(manifests: list[Manifest | None]) -> Manifest | None:
        found = [manifest for manifest in manifests if manifest]
        if len({manifest.id for manifest in found}) > 1:
            raise DamageError(
                Problem(str(folder), "is of different saves on different nodes", "Use another checkpoint.")
            )
        advice = "None of this job's nodes has it. Run on the node of rank {} too, or use another checkpoint."
        files = found[0].files if found else {}
        if lacking := [name for name in files if not (whole / name).is_file() and not may_be_removed(name)]:
            raise DamageError(
                *(Problem(str(folder / name), "is missing", advice.format(files[name].rank)) for name in lacking)
            )
        return next(iter(found), None)

    def own_manifest() -> Manifest | None:
        return read_manifest(local) if form_of(local) is Form.COMPLETE else None

    manifest = nodes.each("load_state", own_manifest, agreed, tell_all=False)

    # A model-parallel job numbers its files by data-parallel rank, and DeepSpeed looks for all of them.
    is_split = bool(manifest and any(map(_OF_A_SPLIT_MODEL.search, manifest.files)))

    def is_wanted(name: str) -> bool:
        assert manifest
        if everything or is_split or manifest.world_size != nodes.cluster.world:
            return True
        match = _OF_ONE_RANK.fullmatch(name)
        return match is None or int(match[1]) in nodes.own

    def fetch() -> None:
        if manifest:
            names = [name for name in manifest.files if name in elsewhere and is_wanted(name)]
            disk.require_space(folder, sum(elsewhere[name] for name in names))
            if form_of(local) is not Form.COMPLETE:
                transfer.put(local / MANIFEST, lambda: [manifest.to_bytes()])
            transfer.upload(whole, {name: manifest.files[name] for name in names}, local, lambda _: None)

    nodes.each("load_state", fetch)


def download(source: Callable[[], Location], folder: Path, nodes: Nodes, quarantine: Path | None = None) -> None:
    """A collective. Fetches from a URL or the mirror onto each node's disk, because DeepSpeed loads only from there.

    In a run, a folder of that name may be the user's, and is moved into `quarantine`. Without a `quarantine`, the
    folder lies in our cache, and holds nothing but an earlier download.
    """

    def make_way() -> None:
        if quarantine:
            target = move_aside(folder, quarantine)
            logger.warning(f"{folder} was in the way of a download, and was moved to {target}. Nothing was deleted.")
        else:
            with take_over(folder) as transaction:
                transaction.delete([], everything=True)

    nodes.each("load_state", lambda: transfer.fetch(source(), folder, make_way))
