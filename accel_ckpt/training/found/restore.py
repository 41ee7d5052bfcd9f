"""Puts a checkpoint's found state back. What this job has no place for gets a warning, since stock goes on too."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

from torch.optim import Optimizer

from accel_ckpt.errors import CheckpointError, UsageError, first_few
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.backends.inventory import FOUND, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.proof import own_rest, read_rest
from accel_ckpt.training.config import Hyperparameters
from accel_ckpt.training.found import entries, libraries
from accel_ckpt.training.found import models as found_models
from accel_ckpt.training.found.entries import ATTRIBUTE, LEFT_OUT, STATE_DICT, Entries
from accel_ckpt.training.found.optimizers import LooseOptimizer
from accel_ckpt.training.found.search import GRADIENTS_OF, NO_OWNER, Search
from accel_ckpt.training.found.walk import Known, Owner, Path, is_a
from accel_ckpt.training.load.compare import plan_load
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.script_settings import ScriptSettings
from accel_ckpt.training.load.weights import load_and_prove
from accel_ckpt.training.log import logger
from accel_ckpt.training.state.references import keeping_references
from accel_ckpt.training.state.values import of_value

_BEGINS_OTHERWISE = "This job begins with another value than the one that saved it did, and keeps its own."


class _Outcome(NamedTuple):
    """One rank's."""

    restored: list[str]
    faults: dict[str, str]
    """The reason for each name that could not be restored."""
    left: dict[str, str]
    """The same for what was left as it is on purpose, and may be no training state."""


class Restoration:
    def __init__(self, search: Search, modules: Iterable[Owner], began_as: Callable[[Owner, Path], str]) -> None:
        self._modules, self._began_as = modules, began_as
        self._search, self._frontend, self._cluster = search, search.frontend, search.frontend.cluster
        self.names: set[str] = set()
        """Of what it has changed, which later saves must therefore hold."""
        self.optimizers: set[Optimizer] = set()

    def run(self, plan: LoadPlan, hyperparameters: Hyperparameters) -> None:
        models = plan.models + self._restore_models(plan)
        saved = {key.name: entry for key, entry in plan.rest.items() if key.role == FOUND and entry}
        if plan.checkpoint.remains or (plan.digests and any(key.role == FOUND for key in plan.digests.values)):
            work = partial(self._restore_entries, plan, models, saved, hyperparameters == "script")
            self._cluster.agree("load_state", work, partial(_report, plan))
        if self._cluster.rank == 0 and _has_lost_gradients(plan, saved):
            logger.warning(
                f"The resume is not exact: {plan.checkpoint.folder} was saved during gradient accumulation, and lacks "
                "the gradients gathered since the last step. Save after an optimizer step."
            )

    def _restore_models(self, plan: LoadPlan) -> list[LiveModel]:
        assert plan.checkpoint.manifest
        names = [r.name for r in plan.checkpoint.manifest.models if r.found and r.name not in plan.names.values()]
        if not names:
            return []
        owners = self._search.owners(self._search.known(plan.models))
        live = found_models.models_of(owners, self._frontend.runtime, plan.models)
        places = {model.name: place for place, model in live.items()}
        common: set[str] = self._cluster.agree("load_state", lambda: set(places), partial(reduce, and_))
        restored, faults = [], dict.fromkeys(set(names) - common, "This job has no such model.")
        for name in (name for name in names if name in common):
            models = [live[places[name]]]
            try:
                own = plan_load(plan.checkpoint, models, LoadOptions(compares_base=False), self._frontend.config)
            except CheckpointError as error:  # Nothing has changed yet, and stock would go on without it.
                faults[name] = str(error)
                continue
            load_and_prove(own)
            self.names.add(places[name])
            restored += models
        if self._cluster.rank == 0:
            _report(plan, [_Outcome([model.name for model in restored], faults, {})])
        return restored

    def _restore_entries(
        self, plan: LoadPlan, models: list[LiveModel], saved: Entries, keeps_scripts_rates: bool
    ) -> _Outcome:
        known = self._search.known(models)
        if any(entry["owner"] == NO_OWNER for entry in saved.values()):
            self._search.census.take()
        owners = self._owners(models, known)
        leaves = {_name_of(owner, path): (owner, path) for owner in owners.values() for path in owner.leaves}
        unfit, outcome = self._unfit(plan, saved), _Outcome([], {}, {})
        for name, entry in saved.items():
            owner = owners.get(entry["owner"])
            if entry["kind"] == LEFT_OUT:
                if owner and not entries.is_as_saved(entry, owner):
                    outcome.left[name] = entry["reason"]
            elif owner is None or (entry["kind"] != ATTRIBUTE and name not in leaves):
                outcome.faults[name] = "This job has no such object yet. Make it before the load."
            elif name in unfit:
                outcome.faults[name] = unfit[name]
            elif "began_as" in entry and entry["began_as"] != self._began_as(owner, entries.path_of(entry)):
                if not entries.is_as_saved(entry, owner):
                    outcome.left[name] = _BEGINS_OTHERWISE
            else:
                self.names.add(name)
                try:
                    if entry["kind"] == ATTRIBUTE:
                        entries.restore_attribute(entry, owner, self._frontend.runtime.device)
                    else:
                        self._restore_leaf(entry, *leaves[name], known, keeps_scripts_rates)
                    outcome.restored.append(name)
                except Exception as error:  # The object's own code may raise anything, and stock would go on.
                    outcome.faults[name] = f"{type(error).__name__}: {error}"
        return outcome

    def _owners(self, models: list[LiveModel], known: Known) -> dict[str, Owner]:
        """By name, all to which an entry may belong."""
        search = self._search
        owners = search.owners(known)
        loose = search.loose_optimizers(list(search.census.optimizers), owners, models, known)
        unowned: dict[str, Any] = {name: each[0] for name, each in loose.items() if len(each) == 1}
        unowned |= search.outside_states(models) | search.gradients(models, owners, loose)
        owners.append(Owner(NO_OWNER, {}, leaves={(name,): leaf for name, leaf in unowned.items()}))
        owners += [owner for owner, _ in libraries.inside_models(models)]
        return {owner.name: owner for owner in (*self._modules, *owners)}

    def _unfit(self, plan: LoadPlan, saved: Entries) -> dict[str, str]:
        """What was cut for other ranks or batches."""
        faults = {}
        if plan.checkpoint.world != plan.world:
            by_rank = {key.name for key in _keys_by_rank(plan) if key.role == FOUND and key.name in saved}
            owners = {saved[name]["owner"] for name in by_rank} - {NO_OWNER}
            unfit = by_rank | {name for name, entry in saved.items() if entry["owner"] in owners}
            faults = dict.fromkeys(unfit, f"Each of {plan.checkpoint.world} ranks had its own.")
        for name in (name for name, entry in saved.items() if "batching" in entry):
            if plan.checkpoint.skip_steps or saved[name]["batching"] != self._frontend.batching(libraries.BATCHING):
                faults[name] = "It was made for other batches than this job's."
        return faults

    def _restore_leaf(self, entry: dict[str, Any], owner: Owner, path: Any, known: Known, keeps_rates: bool) -> None:
        leaf, device = owner.leaves[path], self._frontend.runtime.device
        if entry["kind"] != STATE_DICT:
            entries.restore_leaf(entry, owner, path, device)
            return
        optimizers, schedulers = ([leaf.optimizer], leaf.schedulers) if is_a(leaf, LooseOptimizer) else ([], [])
        settings, expected = ScriptSettings([], optimizers, schedulers), of_value(entry["value"])
        with (
            keeping_references([leaf, *schedulers], known.identities | set(map(id, optimizers))),
            settings.loading_only_positions() if keeps_rates else nullcontext(),
        ):
            leaf.load_state_dict(entry["value"])
        self.optimizers.update(map(innermost, optimizers))
        if keeps_rates and optimizers:
            settings.restore(self._cluster.world)
        elif of_value(leaf.state_dict()) != expected:
            raise UsageError("Its `load_state_dict` has not given back all that was saved.")


def _has_lost_gradients(plan: LoadPlan, saved: Entries) -> bool:
    """They are saved only in a job with several optimizers, and never an engine's."""
    if not (plan.checkpoint.manifest and plan.checkpoint.manifest.mid_accumulation):
        return False
    has_an_engine = any(model.backend.holds_optimizer for model in plan.models)
    return has_an_engine or not any(name.startswith(GRADIENTS_OF) for name in saved)


def _keys_by_rank(plan: LoadPlan) -> list[Key]:
    """Of what differed between the ranks. The output of `recover` has no digests, so its second rank tells."""
    if plan.digests:
        return [key for key in plan.digests.values if key.rank]
    if plan.checkpoint.has(own_rest(1)):
        return list(read_rest(plan.checkpoint.folder / own_rest(1), "cpu"))
    return []


def _name_of(owner: Owner, path: Any) -> str:
    return str(path[0]) if owner.name == NO_OWNER else owner.name_of(path)


def _report(plan: LoadPlan, outcomes: list[_Outcome]) -> None:
    folder = plan.checkpoint.folder
    restored = dict.fromkeys(name for outcome in outcomes for name in outcome.restored)
    if restored:
        logger.info(f"Also restored {first_few(restored)}.")
    for reason, names in _by_reason(outcome.faults for outcome in outcomes).items():
        logger.warning(f"The resume is not exact: {first_few(names)} of {folder} was not restored. {reason}")
    for reason, names in _by_reason(outcome.left for outcome in outcomes).items():
        logger.warning(
            f"The resume may not be exact: {first_few(names)} had changed during training, and was not restored from "
            f"{folder}. {reason} If training needs it, save it by a state_dict, or a module's get_extra_state."
        )


def _by_reason(reasons_of_ranks: Iterable[dict[str, str]]) -> dict[str, dict[str, None]]:
    names: dict[str, dict[str, None]] = {}
    for reasons in reasons_of_ranks:
        for name, reason in reasons.items():
            names.setdefault(reason, {})[name] = None
    return names
