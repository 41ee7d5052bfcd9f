"""One job's found state, from its start through each save to a resume."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from accel_ckpt.training.backends.inventory import FOUND, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.cluster.ranks import Question
from accel_ckpt.training.config import Hyperparameters
from accel_ckpt.training.found import libraries
from accel_ckpt.training.found import models as found_models
from accel_ckpt.training.found.attributes import Attributes
from accel_ckpt.training.found.entries import ATTRIBUTE, STATE_DICT, Entries, attribute_entry
from accel_ckpt.training.found.modules import ModuleAttributes
from accel_ckpt.training.found.optimizers import LooseOptimizer
from accel_ckpt.training.found.restore import Restoration
from accel_ckpt.training.found.search import NO_OWNER, Search
from accel_ckpt.training.found.walk import Known, Owner, Path, is_a, owners_within
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.state import steps

_UNFROZEN = "Training has frozen or unfrozen parameters, and the code that did so has to do it again in this job."
_OF_A_CALLBACK = "A callback's numbers may count what only that process has done, such as its set-up or a measurement."


class FoundState:
    """Models are saved as those in `models=` are. All else goes into the rest, where each rank may have its own."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._cluster = frontend, frontend.cluster
        self._attributes, self._search, self._warn_once = Attributes(), Search(frontend), WarnOnce()
        self._marks: dict[str, list[int]] | None = None
        """Of the models, as the script has built them."""
        self._steps_before = weakref.WeakKeyDictionary[Optimizer, int]()
        """An optimizer that has only stepped before this job began is an earlier job's."""
        self._restored = weakref.WeakSet[Optimizer]()
        self._modules = ModuleAttributes()
        self._has_saved_or_restored = False
        self._trainable: list[bool] | None = None
        """Of each parameter, at the start."""

    def note_as_built(self) -> None:
        """Before anything is loaded, and before the callbacks hear that training begins."""
        if self._marks is not None:
            return
        self._marks = {}
        self._steps_before.update(steps.seen_in_this_process())
        if roots := self._frontend.roots():
            built = self._frontend.modules_as_built()
            owners = owners_within(roots, Known(built, self._frontend.optimizers()))
            self._attributes.note_as_built(owners)
            for place, model in found_models.models_of(owners, self._frontend.runtime, []).items():
                self._marks[place] = found_models.mark_of_model(model)

    def note_start(self) -> None:
        """Just before the first step, and before `restore`."""
        models = self._frontend.models()
        owners = self._search.owners(self._search.known(models))
        self._attributes.note_start(owners)
        self.note_modules(models, owners)
        if self._trainable is None:
            self._trainable = _trainable_in(models)

    def note_modules(self, models: list[LiveModel], owners: Iterable[Owner] = ()) -> None:
        """Until training begins, what the script sets in a module counts as built."""
        held = {model.name: model.held for model in models}
        held |= {f"registered object {index}": each for index, each in enumerate(self._frontend.registered())}
        held |= {owner.name_of(path): leaf for owner in owners for path, leaf in owner.leaves.items()}
        modules = {name: unwrap(each) for name, each in held.items() if is_a(each, torch.nn.Module)}
        self._modules.note_start(modules, again=not (self._has_saved_or_restored or self._moved()))

    def adding_changed(self, models: list[LiveModel]) -> Question:
        """Its answer appends the found models that are to be saved to the job's own `models`."""
        live: dict[str, LiveModel] = {}

        def report() -> found_models.Report:
            owners = self._search.owners(self._search.known(models))
            owners = list(map(self._attributes.as_at_start, owners))
            live.update(found_models.models_of(owners, self._frontend.runtime, models))
            reported = {}
            for place, model in live.items():
                mark = found_models.mark_of_model(model)
                has_changed = place in self._attributes.changed or mark != (self._marks or {}).get(place)
                mark_of_whole = hash(tuple(mark)) if found_models.is_whole_on_each_rank(model) else None
                reported[place] = bool(mark) and has_changed, mark_of_whole
            return reported

        def hear(choice: tuple[list[str], list[str]]) -> None:
            changed, shared = choice
            self._attributes.changed.update(changed)
            models.extend(found_models.numbered_after(models, [live[place] for place in shared]))

        return Question(report, found_models.choose, hear)

    def entries(self, models: list[LiveModel]) -> dict[Key, Any]:
        """This rank's, for a save of these models."""
        if not self._has_saved_or_restored:
            self._has_saved_or_restored = True
            self.note_modules(models)  # Those that were prepared after the manager was made, for the next save.
        entries = Entries()
        for owner, names in libraries.inside_models(models):
            for name in names:
                entry = attribute_entry((name,), owner.attributes[name])
                entries[owner.name_of((name,))] = entry | {"owner": owner.name}
        unowned: dict[str, Any] = self._search.outside_states(models)
        stepped, owners, loose = self._stepped(models), [], {}
        if stepped or self._frontend.roots():
            known = self._search.known(models)
            named = [model for model in models if not model.is_found]
            owners = self._search.owners(known if len(named) == len(models) else self._search.known(named))
            loose = self._search.loose_optimizers(stepped, owners, models, known)
            entries |= self._of_loose_optimizers(loose) | self._of_owners(owners, models, known)
        searched = [each for owner in owners for each in (*owner.holders, *owner.leaves.values())]
        entries = self._modules.entries(set(map(id, [*searched, *self._frontend.registered()]))) | entries
        unowned |= self._search.gradients(models, owners, loose)
        for name, stateful in unowned.items():
            if state := stateful.state_dict():
                entries[name] = {"kind": STATE_DICT, "value": state, "owner": NO_OWNER}
        return {Key("", FOUND, name): entry for name, entry in entries.items()}

    def _of_loose_optimizers(self, loose: dict[str, list[LooseOptimizer]]) -> Entries:
        entries = Entries()
        for name, optimizers in loose.items():
            if len(optimizers) > 1:
                self._warn_once(
                    f"{len(optimizers)} optimizers are each '{name}', so a resumed run could not tell them apart, and "
                    "they are not saved. Pass them and their models to accelerator.prepare."
                )
            elif entry := self._attributes.state_dict_entry(name, optimizers[0]):
                entries[name] = entry | {"owner": NO_OWNER}
        return entries

    def _of_owners(self, owners: list[Owner], models: list[LiveModel], known: Known) -> Entries:
        entries = Entries()
        obstacle = _UNFROZEN if owners and self._trainable != _trainable_in(models) else None
        for owner in owners:
            # A callback acts by side effects. With its count restored, it would not repeat those that this job needs.
            is_of_a_callback = owner.holders[0] is not owners[0].holders[0]
            own = self._attributes.entries(owner, known, _OF_A_CALLBACK if is_of_a_callback else obstacle)
            attributes = [entry for entry in own.values() if entry["kind"] == ATTRIBUTE]
            are_counts = all(
                "began_as" in entry and type(entry["value"]) in (int, float, set, frozenset) for entry in attributes
            )
            if not (owner.name or are_counts):  # It may be a Trainer's work between steps.
                for entry in attributes:
                    entry["batching"] = self._frontend.batching(libraries.BATCHING)
            entries |= {name: entry | {"owner": owner.name} for name, entry in own.items()}
        return entries

    def _moved(self) -> list[Optimizer]:
        """Those that have stepped since this job began."""
        seen = steps.seen_in_this_process()
        return [each for each, count in seen.items() if count > self._steps_before.get(each, 0)]

    def _stepped(self, models: list[LiveModel]) -> list[Optimizer]:
        saved = set(map(id, self._search.saved_optimizers(models)))
        return [each for each in {*self._moved(), *self._restored} if id(each) not in saved]

    def identities_of_saved(self, models: list[LiveModel]) -> set[int]:
        """Of the objects that a library saves, to which other saved objects may refer."""
        return self._search.known(models).identities

    def restore(self, plan: LoadPlan, hyperparameters: Hyperparameters) -> None:
        """A collective, after the load of the job's own models."""
        if not (plan.options.with_optimizer and plan.checkpoint.manifest):
            return
        self.note_modules(plan.models)
        self._has_saved_or_restored = True
        restoration = Restoration(self._search, self._modules.owners(), self._began_as)
        restoration.run(plan, hyperparameters)
        self._attributes.changed |= restoration.names
        self._restored.update(restoration.optimizers)

    def _began_as(self, owner: Owner, path: Path) -> str:
        return self._modules.began_as(owner, path) or self._attributes.began_as(owner, path)


def _trainable_in(models: list[LiveModel]) -> list[bool]:
    """Of the model that is being trained."""
    return [parameter.requires_grad for parameter in models[0].held.parameters()]
