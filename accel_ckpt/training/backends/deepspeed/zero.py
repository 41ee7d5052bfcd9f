"""A DeepSpeed engine with an optimizer, at any stage. DeepSpeed saves and loads it, through our writer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import CheckpointError
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.formats.zero.files import FRAGMENT_KEYS, ZeroFiles, fragments_in
from accel_ckpt.formats.zero.layout import place_apart, place_together
from accel_ckpt.formats.zero.optimizer_file import ZENFLOW
from accel_ckpt.training.backends.base import LocalShard, Masters, innermost
from accel_ckpt.training.backends.deepspeed import layout
from accel_ckpt.training.backends.deepspeed.internals import (
    checks,
    cpu_adam,
    muon,
    optimizers,
    splits,
    swap,
    training,
    zenflow,
)
from accel_ckpt.training.backends.deepspeed.internals import files as engine_files
from accel_ckpt.training.backends.deepspeed.internals import parameters as zero3
from accel_ckpt.training.backends.deepspeed.tag_folder import TagFolderBackend
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.quantized import require_same_scales, scales_of
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.cluster.ranks import catch_up, own_rank
from accel_ckpt.training.log import logger
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import schedules
from accel_ckpt.training.state.digests import Sharing, Span
from accel_ckpt.view import clean_names


class ZeroBackend(TagFolderBackend):
    holds_optimizer = True

    def __init__(self, model: LiveModel) -> None:
        super().__init__(model)
        self.stage = int(self.engine.zero_optimization_stage())
        self.layout, self.global_batch = f"ZeRO-{self.stage}", self.engine.train_batch_size()
        self.layout += f" ({splits.layout_of(self.engine)})" if self.split else ""
        self.exports_from_shards = not self.is_rank_specific

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        if not is_engine(held):
            return False
        checks.require_engine(held)  # Every engine comes by here before anything else is asked of it.
        return optimizers.is_trained(held)

    @classmethod
    def find_training(cls, held: Any, optimizers: Sequence[Any]) -> tuple[bool, tuple[Any, ...]]:
        """The engine has its own optimizer."""
        return True, ()

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        tag: str = options.pop("tag", None) or self.model.tag
        added, (fragments, shapes) = self._added_parameters(without_frozen), FRAGMENT_KEYS[without_frozen]
        if self.engine.pipeline_parallelism:  # Its loader would look for every frozen parameter under its own keys.
            fragments, shapes = FRAGMENT_KEYS[1]

        def save(state: dict[str, Any], path: str) -> None:
            with writer.guard(tag):
                if without_frozen and state.get("module"):  # DeepSpeed would drop or keep others than we do.
                    state["module"] = self.model.without_frozen(engine_files.model_file_entries(self.engine))
                for name, parameter in added.items() if "module" in state else ():
                    state[shapes] = {**(state.get(shapes) or {}), name: torch.Size(zero3.full_shape(parameter))}
                    state[fragments] = {**(state.get(fragments) or {}), name: zero3.own_elements(parameter)}
                if "module" in state and self.stage and "param_shapes" not in state:  # DeepSpeed 0.16, with experts.
                    state["param_shapes"] = optimizers.flat_shapes(self.engine)
                if "module" in state and (boundaries := splits.stage_boundaries(self.engine)):
                    state[layout.STAGE_BOUNDARIES] = boundaries
                if "optimizer_state_dict" in state and self._has_zenflow_state:
                    state["optimizer_state_dict"][ZENFLOW] = zenflow.state_of(self.engine)
                writer.save(str(Path(path).relative_to(writer.staging)), state)

        options |= {"save_latest": False, "exclude_frozen_parameters": without_frozen}
        writer.catch_up()  # DeepSpeed begins by comparing the ranks' tags.
        with (
            writer.guard(tag),
            engine_files.saving_through(self.engine, save, lambda: writer.guard(tag), writer.catch_up),
        ):
            self.engine.save_checkpoint(str(writer.staging), tag, **options)
        return tag

    @property
    def _has_zenflow_state(self) -> bool:
        return zenflow.is_used(self.engine) and not zenflow.steps_in_another_process(self.engine)

    def save_for_trainer(self, writer: Writer, optimizer: Any, without_frozen: bool) -> tuple[str, str]:
        tag = self.save(writer, without_frozen, tag=f"global_step{self.optimizer_steps()}")
        if writer.rank == 0:
            writer.save_bytes("latest", tag.encode())
        return tag, ""

    def save_weights(self, writer: Writer) -> str:
        """Only DeepSpeed's own files say how a model is split, or that MiCS has cut it across some of the ranks."""
        return self.save(writer) if self.split or optimizers.is_mics(self.engine) else super().save_weights(writer)

    def _added_parameters(self, without_frozen: bool) -> dict[str, torch.nn.Parameter]:
        """What ZeRO-3 would save nowhere: trainable ones outside the optimizer, frozen ones on NVMe or not skipped.

        A pipeline files a tied layer by number, and not at all if it has a `forward_fn`. Only ZeRO's files name it.
        """
        optimized, skipped = set(map(id, self.stepped_parameters())), self.model.frozen_names()
        if self.engine.pipeline_parallelism:
            tied = self.module.get_submodule("tied_modules").named_parameters("tied_modules")
            return {name: p for name, p in tied if not (self.stage and id(p) in optimized)}
        named = {n: p for n, p in self.module.named_parameters() if zero3.is_partitioned(p) and id(p) not in optimized}
        clean = clean_names(dict(self.module.named_parameters()))
        if without_frozen:
            return {n: p for n, p in named.items() if p.requires_grad or clean[n] not in skipped}
        return {n: p for n, p in named.items() if p.requires_grad or zero3.is_on_nvme(p)}

    def layout_obstacle(self, saved: SavedModel, is_readable: bool) -> str | None:
        engine, files = self.engine, saved.zero_shards
        if self.split and engine.pipeline_parallelism:
            if not (files and layout.has_same_stages(engine, files, self._groups_by_stage())):
                return "it was not saved by a pipeline that is cut into the same stages"
        elif optimizers.is_mics(engine):
            if not (files and self._has_own_partitions(files)):
                return "MiCS resumes only with the shard size and the ranks that saved"
        elif self.is_rank_specific or (not is_readable and (self.split or (files and files.layout.is_split))):
            is_alike = files and layout.has_same_ranks(engine, files)
            if not (files and is_alike and (not self.stage or layout.has_same_shapes(engine, files))):
                return "it was saved with other parallel degrees, in a layout that resumes only with the same ones"
        return None

    def _has_own_partitions(self, files: ZeroFiles) -> bool:
        is_alike = files.has_optimizer_shards and layout.has_same_ranks(self.engine, files)
        return is_alike and layout.has_same_partitions(self.engine, files)

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        """DeepSpeed's load checks little of this."""
        engine, files = self.engine, saved.zero_shards
        if not optimizers.has_known_optimizer(engine):
            is_same_kind = files and files.is_of_zenflow == zenflow.is_used(engine)
            if not (files and is_same_kind and self._has_own_stage_and_world(files, world)):
                raise optimizers.unknown_optimizer(engine)
            return True
        # It drops part of the state under NVMe offload, and fails under MiCS.
        is_on_nvme = swap.is_swapping(engine) or any(map(zero3.is_on_nvme, self.module.parameters()))
        if files is None or is_on_nvme or optimizers.is_mics(engine) or files.layout.nvme or files.is_of_zenflow:
            return False
        if files.has_optimizer_shards:
            return self._has_own_partitions(files)
        if self.stage or files.is_partitioned:
            return False
        if (self.split or files.layout.is_split) and not layout.has_same_ranks(engine, files):
            return False
        has_masters = "optimizer_state_dict" in (files.model_state.get("optimizer") or {})
        return has_masters == bool(optimizers.flat_masters(engine))

    def _has_own_stage_and_world(self, files: ZeroFiles, world: int) -> bool:
        if not files.has_optimizer_shards:
            return not (files.is_partitioned or self.stage)
        first = files.optimizer(0)
        return files.world == world and self.stage in ((0, 1) if first.is_bf16_optimizer else (first.stage,))

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        scales, file = scales_of(self.module), engine_files.model_file(self.engine, path)
        if scales and options.get("load_module_strict", True) and not lacks_frozen:
            require_same_scales(scales, engine_files.read_state(file)["module"], path)
        # First, because DeepSpeed's load ends by gathering the small parameters.
        if added := self._added_parameters(lacks_frozen):
            fragments = fragments_in(engine_files.read_state(file))
            with zero3.rewriting_fragments(self.module, self.engine):
                for name in added.keys() & fragments.keys():
                    zero3.own_elements(added[name]).copy_(fragments[name])
        is_renamed = not self.split and any(name != saved for name, saved in self.model.state_names.items())
        options |= {"load_module_strict": False} if lacks_frozen or is_renamed or scales else {}
        if not engine_files.load_checkpoint(self.engine, str(path.parent), path.name, **options):
            raise CheckpointError(f"DeepSpeed found nothing to load in {path}. Check that all ranks can read it.")
        zero3.drop_secondary_copies(self.module, self.engine)
        muon.adopt_momentum(self.engine)
        if zenflow.is_used(self.engine) and options.get("load_optimizer_states", True):
            self._load_zenflow(path)
        cpu_adam.catch_up(self.torch_optimizer, self.engine.global_steps)

    def _load_zenflow(self, path: Path) -> None:
        if self._has_zenflow_state and (state := zenflow.saved_in(self.engine, path)):
            with zero3.rewriting_fragments(self.module, self.engine):
                zenflow.restore(self.engine, state)
        elif own_rank() == 0:
            logger.warning(
                f"ZenFlow starts afresh from the weights in {path}. Its state is kept only if accel_ckpt has saved it, "
                "and only without `overlap_step`, which holds Adam's moments in another process."
            )

    @property
    def torch_optimizer(self) -> Any:
        return innermost(self.engine.optimizer)

    def is_served_by(self, optimizer: Any) -> bool:
        return self.engine.optimizer is getattr(optimizer, "optimizer", None)

    def groups(self) -> list[list[torch.nn.Parameter]]:
        return optimizers.optimized_parameters(self.engine)

    def index(self) -> ParameterIndex:
        self._groups_by_stage()  # All ranks are here, and rank 0 will ask alone.
        return super().index()

    def _groups_by_stage(self) -> list[list[list[str]]]:
        return splits.of_each_stage(self.engine, "groups", super().trained_names())

    def trained_names(self) -> list[list[str]]:
        if (split := self.split) is None:
            return super().trained_names()
        groups = (chain(*parts) for parts in zip_longest(*self._groups_by_stage(), fillvalue=()))
        return [list(dict.fromkeys(chain(*map(split.whole_names, names)))) for names in groups]

    @property
    def torch_optimizers(self) -> list[Any]:
        return [self.torch_optimizer, *optimizers.backup_optimizers(self.engine)]

    @property
    def is_accumulating(self) -> bool:
        return not training.is_between_steps(self.engine)

    @property
    def stepper(self) -> object:
        return self.engine

    @property
    def scheduler(self) -> Any:
        return self.engine.lr_scheduler

    def stepped_parameters(self) -> list[torch.Tensor]:
        groups = self.groups() or [[p for p in self.module.parameters() if p.requires_grad]]
        return [parameter for group in groups for parameter in group]

    def counters(self) -> dict[str, Any]:
        return optimizers.counters(self.engine)

    def local_shards(self) -> list[LocalShard]:
        shards = list[LocalShard]()
        for master, parameters, rank, world, gaps in optimizers.flat_masters(self.engine) or ():
            swapped = swap.SwappedSlots.of(self.engine, master)
            held = swapped.contents(master) if swapped else master
            if self.is_rank_specific:
                members = {f"partition {len(shards)}": Span.whole(held, Sharing.OWN)}
                shards.append(LocalShard(master, members, True, swapped))
                continue
            numels, is_apart = list(map(zero3.full_numel, parameters)), any(map(zero3.is_partitioned, parameters))
            places = place_apart(numels, world) if is_apart else place_together(numels, master.numel(), gaps)
            sharing, members = Sharing.SHARD if world > 1 else Sharing.REPLICA, {}
            for parameter, place in zip(parameters, places, strict=True):
                _, offset, start, count = place.owned_by(rank) or (0, 0, 0, 0)
                span = Span(held, offset, count, start, place.numel, sharing)
                members[self.model.names_by_id[id(parameter)]] = self._placed(parameter, span)
            shards.append(
                LocalShard(master, members, True, swapped or muon.WholeMatrices.of(self.engine, master, members))
            )
        return shards or super().local_shards()

    def flat_masters(self) -> list[torch.Tensor]:
        if not optimizers.has_known_optimizer(self.engine):
            return []
        return [flat.master for flat in optimizers.flat_masters(self.engine) or ()]

    def masters(self) -> Masters | None:
        if swap.is_swapping(self.engine) or not optimizers.has_known_optimizer(self.engine):
            return None
        flats = optimizers.flat_masters(self.engine) or ()
        apart = [flat.master for flat in flats if not optimizers.is_also_the_weights(flat)]
        return Masters(apart, optimizers.fragment_views(self.engine))

    @contextmanager
    def rewriting_weights(self) -> Iterator[None]:
        with super().rewriting_weights():
            yield
            catch_up()
            with torch.no_grad():
                optimizers.update_working_weights(self.engine)

    def load_optimizer_state(self, states: dict[int, Any], groups: Iterable[dict[str, Any]]) -> None:
        counting = getattr(self.torch_optimizer, "aux_optimizer", None) or self.torch_optimizer  # Muon's Adam.
        for state in (state for state in states.values() if "step" in state):
            if type(counting).__module__.startswith("deepspeed"):  # Its kernels count steps in an int.
                state["step"] = int(state["step"])
            elif counting is not self.torch_optimizer:  # torch's own load would see to this.
                state["step"] = torch.tensor(float(state["step"]))
        with optimizers.masters_in_groups(self.engine):
            super().load_optimizer_state(states, groups)
        swap.register_slots(self.engine)
        muon.adopt_momentum(self.engine)

    def read_counters(self, files: ZeroFiles) -> tuple[dict[str, Any], dict[str, Any]]:
        state = engine_files.read_state(files.model_file(0))
        if files.has_optimizer_shards:
            return state, engine_files.read_state(files.optimizer_file(0))["optimizer_state_dict"]
        return state, state.get("optimizer") or {}

    def forget_progress(self) -> None:
        super().forget_progress()
        self.restore_counters(dict.fromkeys(("global_steps", "global_samples", "skipped_steps"), 0), {}, False)

    def restore_counters(self, state: dict[str, Any], optimizer_state: dict[str, Any], with_scheduler: bool) -> None:
        optimizers.restore_counters(self.engine, state, optimizer_state)
        cpu_adam.catch_up(self.torch_optimizer, self.engine.global_steps)
        if with_scheduler and self.scheduler is not None:
            schedules.load_or_place(self.scheduler, state.get("lr_scheduler") or None, self.engine.global_steps)

    def least_bytes(self) -> int:
        masters = [master for master in getattr(self.torch_optimizer, "state", ()) if isinstance(master, torch.Tensor)]
        return sum(tensor.nbytes for tensor in (*masters, *self._slots())) if self.stage else super().least_bytes()
