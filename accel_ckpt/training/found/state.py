"""One job's found state, from its start through each save to a resume."""

import weakref
from typing import Any

from torch.optim import Optimizer

from accel_ckpt.training.backends.inventory import FOUND, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Question
from accel_ckpt.training.config import Hyperparameters
from accel_ckpt.training.found import attributes, libraries
from accel_ckpt.training.found import models as found_models
from accel_ckpt.training.found.attributes import ATTRIBUTE, Attributes, Entries
from accel_ckpt.training.found.restore import Restoration
from accel_ckpt.training.found.search import NO_OWNER, Search
from accel_ckpt.training.found.walk import Known, owners_within
from accel_ckpt.training.frontends.base import Frontend
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.state import steps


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
        self._attributes.note_start(self._search.owners(self._search.known(self._frontend.models())))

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
        entries = Entries()
        for owner, names in libraries.inside_models(models):
            for name in names:
                entry = attributes.attribute_entry(name, owner.attributes[name])
                entries[owner.name_of((name,))] = entry | {"owner": owner.name}
        for name, outside in self._search.outside_states(models).items():
            if state := outside.state_dict():
                entries[name] = {"kind": attributes.STATE_DICT, "value": state, "owner": NO_OWNER}
        stepped = self._stepped(models)
        if stepped or self._frontend.roots():
            entries |= self._searched(models, stepped)
        return {Key("", FOUND, name): entry for name, entry in entries.items()}

    def _searched(self, models: list[LiveModel], stepped: list[Optimizer]) -> Entries:
        known, entries = self._search.known(models), Entries()
        owners = self._search.owners(self._search.known([model for model in models if not model.is_found]))
        for name, optimizers in self._search.loose_optimizers(stepped, owners, models, known).items():
            if len(optimizers) > 1:
                self._warn_once(
                    f"{len(optimizers)} optimizers are each '{name}', so a resumed run could not tell them apart, and "
                    "they are not saved. Pass them and their models to accelerator.prepare."
                )
            elif entry := self._attributes.state_dict_entry(name, optimizers[0]):
                entries[name] = entry | {"owner": NO_OWNER}
        for owner in owners:
            for name, entry in self._attributes.entries(owner, known).items():
                entries[name] = entry | {"owner": owner.name}
                if entry["kind"] == ATTRIBUTE and not owner.name:
                    entries[name]["batching"] = self._frontend.batching(libraries.BATCHING)
        return entries

    def _stepped(self, models: list[LiveModel]) -> list[Optimizer]:
        saved = set(map(id, self._search.saved_optimizers(models)))
        moved = [
            each for each, count in steps.seen_in_this_process().items() if count > self._steps_before.get(each, 0)
        ]
        return [each for each in {*moved, *self._restored} if id(each) not in saved]

    def identities_of_saved(self, models: list[LiveModel]) -> set[int]:
        """Of the objects that a library saves, to which other saved objects may refer."""
        return self._search.known(models).identities

    def restore(self, plan: LoadPlan, hyperparameters: Hyperparameters) -> None:
        """A collective, after the load of the job's own models."""
        if not (plan.options.with_optimizer and plan.checkpoint.manifest):
            return
        restoration = Restoration(self._search)
        restoration.run(plan, hyperparameters)
        self._attributes.changed |= restoration.names
        self._restored.update(restoration.optimizers)
