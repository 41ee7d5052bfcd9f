"""The manager behind `engine.save_checkpoint` and `load_checkpoint`."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from accel_ckpt import vitals
from accel_ckpt.catalog.entry import is_a_counted_tag
from accel_ckpt.catalog.listing import entries_in
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError
from accel_ckpt.formats.names import series_of
from accel_ckpt.launch.adoption import warn
from accel_ckpt.launch.installed_manager import InstalledManager
from accel_ckpt.store.leftovers import hidden_in
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.training.backends.deepspeed.internals.files import result_of_load
from accel_ckpt.training.cluster.nodes import differ_on_a_machine, find_nodes, here
from accel_ckpt.training.cluster.roll_call import Call
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.deepspeed.tags import Finding, Tag, TagFrontend, latest_in
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.resume import Candidate, named_on_the_line, newest_intact
from accel_ckpt.training.run import Run, clear_away

_ACTION = "load_checkpoint"
_homes: set[Path] = set()
"""The folders that this process's engines have used. They share the mirror, but none is to get another's tags."""


class TagManager(InstalledManager[Tag]):
    """It locks a folder only for retention or the mirror, since stock lets jobs share one under different tags."""

    def __init__(self, engine: Any, config: Config) -> None:
        self._engine, self._config = engine, config
        self._recorded: Run | None = None
        """The first folder that it has saved a checkpoint into, which gets the journal."""
        self._last: Tag | None = None
        super().__init__(TagFrontend(config, engine))

    def _begin_record(self) -> None:
        if self._recorded:
            self._core.recorder.begin(self._recorded, self._steps.last)
            vitals.tell(run=str(self._recorded.folder))

    def save_tag(self, directory: Address, name: str, options: dict[str, Any]) -> None:
        self.save_anywhere(Tag(local_path(directory).absolute(), name), **options)

    def _join_rank_0(self, tag: Tag, _: Path, /) -> Tag:
        tag.directory.mkdir(parents=True, exist_ok=True)
        return self._cluster.on_first("save_checkpoint", lambda: tag)

    def _save_to(self, tag: Tag, /, *rest: Any, **options: Any) -> Path:
        home, is_counted = tag.checkpoint.parent, is_a_counted_tag(tag.checkpoint.name)
        if self._config.retention != Retention():
            self._warn_of_uncounted(tag, is_counted)
        has_run = (self._config.retention != Retention() or self._config.mirror) and (is_counted or not tag.is_alone)
        _homes.add(home.resolve())
        if has_run:
            self._folders.take_as_run(home)
        if self._recorded is None and (has_run or not tag.is_alone):
            self._recorded = self._core.run_in(home)
        folder = self.save_state(tag.checkpoint, *rest, tag=tag, **options)
        self._last = tag
        return folder

    def _warn_of_uncounted(self, tag: Tag, is_counted: bool) -> None:
        home, last = tag.checkpoint.parent, self._last.checkpoint.parent if self._last else None
        if not is_counted:
            warn(f"The `keep_*` options count only names such as global_step40 or epoch-2, not {tag.checkpoint.name}.")
        elif last and last != home and series_of(str(last)) == series_of(str(home)):
            warn(f"The `keep_*` options count the tags of one folder, so those in {last} and {home} all stay.")

    def plan_tag(self, directory: Address, name: str | None, options: dict[str, Any]) -> LoadPlan | None:
        """None if there is no such checkpoint, or if DeepSpeed is to load it by itself."""
        cluster, check = self._cluster, partial(self._loads.plan, **options)
        reads_one_file = self._reads_one_file(options)
        if reads_one_file and not self._do_all_ranks_call(Call(_ACTION, "", self._engine.micro_steps)):
            raise UnsupportedError("Not all ranks have made the call.")
        folder = local_path(directory).absolute()
        own = cluster.together(_ACTION, lambda: Tag(folder, name or latest_in(folder)))
        tag = self._common_tag(own)
        _homes.add(tag.checkpoint.parent.resolve())
        cluster.on_first(_ACTION, lambda: clear_away(hidden_in(tag.directory), self._frontend.warn_once))
        kind = cluster.agree(_ACTION, tag.look, lambda found: max(found))
        if kind is Finding.FOREIGN:
            return None
        checkpoint = tag.directory if kind is Finding.ALONE else tag.path
        may_hand_over = reads_one_file and kind in (Finding.RESUMABLE, Finding.ALONE)
        if may_hand_over and cluster.agree(_ACTION, lambda: tag == own and tag.has_one_weights_file(checkpoint), all):
            find_nodes(_ACTION, checkpoint, cluster).each(_ACTION, partial(tag.check_weights_file, checkpoint))
            return None
        if kind is Finding.ALONE or (name and kind is not Finding.ABSENT):
            return check(checkpoint)
        if kind is Finding.RESUMABLE:
            if options["load_module_only"]:  # It is no resume, so no tag gives way to another.
                return check(checkpoint)
            with suppress(DamageError):  # The search for an older one reports it.
                return check(tag.path)
        return self._search(tag, name, check)

    def _search(self, tag: Tag, name: str | None, check: Callable[[Path], LoadPlan]) -> LoadPlan | None:
        """On the mirror, and without a `name` also among the older tags."""
        run = self._core.run_in(tag.directory)
        if run.uploads:
            run.uploads.other_runs = _homes - {tag.directory.resolve()}
        if (name or not tag.name) and not self._cluster.on_first(_ACTION, partial(_is_mirrored, run, name)):
            return None
        if name:
            return named_on_the_line(run, self._cluster, name, check)
        return self._newest_intact(run, tag, check)

    def _reads_one_file(self, options: dict[str, Any]) -> bool:
        """Whether DeepSpeed's load needs only the model's file. It then meets no other rank, and takes any stage's."""
        [model] = self._frontend.models()
        if model.backend.is_partitioned or model.backend.is_split or model.backend.is_rank_specific:
            return False
        if options["load_module_only"]:
            return True
        reads_optimizer = self._engine.optimizer is not None and options["load_optimizer_states"]
        return not (reads_optimizer or self._engine.zero_optimization())

    def _common_tag(self, own: Tag) -> Tag:
        """Its name is empty if neither the script nor a file `latest` gives one."""
        found = self._cluster.agree(_ACTION, lambda: (here(), own), list)
        if differ_on_a_machine((machine, str(tag.path.resolve())) for machine, tag in found):
            if self._cluster.agree(_ACTION, lambda: bool(own.name) and own.path.is_dir(), all):
                raise UnsupportedError("The ranks name different checkpoints.")
            warn(f"The ranks name different checkpoints, so all load rank 0's, {found[0][1].path}.")
            return found[0][1]
        return Tag(own.directory, next((tag.name for _, tag in found if tag.name), ""))  # A new node has no `latest`.

    def _newest_intact(self, run: Run, latest: Tag, check: Callable[[Path], LoadPlan]) -> LoadPlan | None:
        def may_be_latest(candidate: Candidate) -> bool:
            """A script that lets no save write that file may write it itself."""
            return candidate.save_latest or series_of(candidate.name) == series_of(latest.name)

        plan, damaged = newest_intact(run, self._cluster, check, is_preferred=may_be_latest)
        if plan is None:
            return None
        chosen = Tag(run.folder, plan.checkpoint.folder.name)
        if latest.name and series_of(chosen.name) != series_of(latest.name):  # It may be another engine's.
            raise CheckpointError(
                f"{latest.path}, which the file `latest` names, cannot be resumed, and the newest sound tag, "
                f"{chosen.name}, is of another kind. Nothing was loaded. Write the tag to go on from into that file."
            )
        run.quarantine(self._cluster, damaged)
        plan.checkpoint.nodes.each(_ACTION, chosen.make_latest)
        return plan

    def load_tag(self, plan: LoadPlan, directory: Address) -> tuple[str, dict[str, Any]]:
        """Returns what DeepSpeed does: the path of this rank's file, and the client state."""
        self._loads.apply(plan)
        [source] = plan.sources.values()
        folder = plan.checkpoint.folder / source.path
        read = partial(result_of_load, self._engine, folder, plan.options.arguments)
        file, client_state = self._cluster.together(_ACTION, read)
        if folder.parent == local_path(directory).absolute():
            return os.path.join(directory, folder.name, file), client_state
        return str(folder / file), client_state


def _is_mirrored(run: Run, name: str | None) -> bool:
    """By its folder's name, since a job's other engines share the mirror. No `name` means one that `latest` had."""
    entries = entries_in(run.uploads.mirror.location()) if run.uploads else []
    lineages = (entry.manifest.lineage for entry in entries if entry.manifest and (name or entry.manifest.save_latest))
    return any(lineage and lineage.folder == run.folder.name for lineage in lineages)
