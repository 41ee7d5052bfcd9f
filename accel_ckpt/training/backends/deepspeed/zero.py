"""A DeepSpeed engine with an optimizer, at any stage. DeepSpeed saves and loads it, through our writer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import CheckpointError
from accel_ckpt.formats.zero.files import FRAGMENT_KEYS, ZeroFiles, fragments_in
from accel_ckpt.formats.zero.layout import place_apart, place_together
from accel_ckpt.training.backends.base import LiveModel, LocalShard, innermost
from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.backends.deepspeed.tag_folder import TagFolderBackend
from accel_ckpt.training.backends.quantized import require_same_scales, scales_of
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.cluster.ranks import own_rank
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
        self.exports_from_shards, self.has_schedule = not self.is_rank_specific, self.engine.lr_scheduler is not None

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, accelerator: Any) -> bool:
        if not is_engine(held):
            return False
        ds.require_engine(held)  # Every engine comes by here before anything else is asked of it.
        return ds.is_trained(held)

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        tag: str = options.pop("tag", self.model.tag)
        added, (fragments, shapes) = self._added_parameters(without_frozen), FRAGMENT_KEYS[without_frozen]

        def save(state: dict[str, Any], path: str) -> None:
            with writer.guard(tag):
                if without_frozen and "module" in state:  # DeepSpeed would drop or keep others than we do.
                    state["module"] = self.model.without_frozen(self.module.state_dict())
                for name, parameter in added.items() if "module" in state else ():
                    state[shapes] = {**(state.get(shapes) or {}), name: torch.Size(ds.full_shape(parameter))}
                    state[fragments] = {**(state.get(fragments) or {}), name: ds.local_fragment(parameter)}
                writer.save(str(Path(path).relative_to(writer.staging)), state)

        options |= {"save_latest": False, "exclude_frozen_parameters": without_frozen}
        with writer.guard(tag), ds.saving_through(self.engine, save, lambda: writer.guard(tag)):
            self.engine.save_checkpoint(str(writer.staging), tag, **options)
        return tag

    def _added_parameters(self, without_frozen: bool) -> dict[str, torch.nn.Parameter]:
        """What ZeRO-3 would save nowhere: trainable ones outside the optimizer, and frozen ones that we do not skip."""
        optimized, skipped = set(map(id, self.stepped_parameters())), self.model.frozen_names()
        named = {n: p for n, p in self.module.named_parameters() if ds.is_partitioned(p) and id(p) not in optimized}
        clean = clean_names(dict(self.module.named_parameters()))
        return {n: p for n, p in named.items() if p.requires_grad or (without_frozen and clean[n] not in skipped)}

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        """DeepSpeed's load checks little of this."""
        files = saved.zero_shards
        if not ds.has_known_optimizer(self.engine):
            if files is None or not self._has_own_stage_and_world(files, world):
                raise ds.unknown_optimizer(self.engine)
            return True
        if files is None:
            return False
        if not files.has_optimizer_shards:
            has_masters = "optimizer_state_dict" in (files.model_state.get("optimizer") or {})
            return not (files.is_partitioned or self.stage) and has_masters == bool(ds.flat_masters(self.engine))
        first, names = files.optimizer(0), [list(shapes) for shapes in files.model_state["param_shapes"]]
        is_alike = (self.stage, world) == (first.stage, files.world)
        return is_alike and ds.partition_layout(self.engine) == (names, first.runs, first.is_bf16_optimizer)

    def _has_own_stage_and_world(self, files: ZeroFiles, world: int) -> bool:
        if not files.has_optimizer_shards:
            return not (files.is_partitioned or self.stage)
        first = files.optimizer(0)
        return files.world == world and self.stage in ((0, 1) if first.is_bf16_optimizer else (first.stage,))

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        scales = scales_of(self.module)
        if scales and options.get("load_module_strict", True) and not lacks_frozen:
            require_same_scales(scales, ds.read_state(path / self.file_name)["module"], path)
        # First, because DeepSpeed's load ends by gathering the small parameters.
        if added := self._added_parameters(lacks_frozen):
            fragments = fragments_in(ds.read_state(path / self.file_name))
            with ds.rewriting_fragments(self.module, self.engine):
                for name in added.keys() & fragments.keys():
                    ds.local_fragment(added[name]).copy_(fragments[name])
        is_renamed = any(name != saved for name, saved in self.model.state_names.items())
        options |= {"load_module_strict": False} if lacks_frozen or is_renamed or scales else {}
        if not ds.load_checkpoint(self.engine, str(path.parent), path.name, **options):
            raise CheckpointError(f"DeepSpeed found nothing to load in {path}. Check that all ranks can read it.")

    @property
    def torch_optimizer(self) -> Any:
        return innermost(self.engine.optimizer)

    def is_served_by(self, optimizer: Any) -> bool:
        return self.engine.optimizer is getattr(optimizer, "optimizer", None)

    def groups(self) -> list[list[torch.nn.Parameter]]:
        return ds.optimized_parameters(self.engine)

    def optimizer_steps(self, recount: bool = False) -> int:
        return int(self.engine.global_steps)

    @property
    def torch_optimizers(self) -> list[Any]:
        return [self.torch_optimizer]

    def stepped_parameters(self) -> list[torch.Tensor]:
        groups = self.groups() or [[p for p in self.module.parameters() if p.requires_grad]]
        return [parameter for group in groups for parameter in group]

    def counters(self) -> dict[str, Any]:
        return ds.counters(self.engine)

    def local_shards(self) -> list[LocalShard]:
        names, shards = {id(tensor): name for name, tensor in self.model.tensors.items()}, list[LocalShard]()
        for master, parameters, world, gaps in ds.flat_masters(self.engine) or ():
            if self.is_rank_specific:
                shards.append(LocalShard(master, {f"partition {len(shards)}": Span.whole(master, Sharing.OWN)}, True))
                continue
            numels, is_apart = list(map(ds.full_numel, parameters)), any(map(ds.is_partitioned, parameters))
            places = place_apart(numels, world) if is_apart else place_together(numels, master.numel(), gaps)
            sharing, members = Sharing.SHARD if world > 1 else Sharing.REPLICA, {}
            for parameter, place in zip(parameters, places, strict=True):
                _, offset, start, count = place.owned_by(own_rank() if world > 1 else 0) or (0, 0, 0, 0)
                members[names[id(parameter)]] = Span(master, offset, count, start, place.numel, sharing)
            shards.append(LocalShard(master, members, is_master=True))
        return shards or super().local_shards()

    @contextmanager
    def rewriting_weights(self) -> Iterator[None]:
        with super().rewriting_weights():
            yield
            with torch.no_grad():
                ds.update_working_weights(self.engine)

    def load_optimizer_state(self, states: dict[int, Any], groups: Iterable[dict[str, Any]]) -> None:
        if type(self.torch_optimizer).__module__.startswith("deepspeed"):  # Its kernels count steps in an int.
            for state in states.values():
                state.update({"step": int(state["step"])} if "step" in state else {})
        with ds.masters_in_groups(self.engine):
            super().load_optimizer_state(states, groups)

    def restore_counters(self, state: dict[str, Any], optimizer_state: dict[str, Any], with_scheduler: bool) -> None:
        ds.restore_counters(self.engine, state, optimizer_state)
        if with_scheduler and (scheduler := self.engine.lr_scheduler) is not None:
            if state.get("lr_scheduler"):
                scheduler.load_state_dict(state["lr_scheduler"])
            else:
                schedules.fast_forward(scheduler, self.engine.global_steps)

    def least_bytes(self) -> int:
        masters = [master for master in getattr(self.torch_optimizer, "state", ()) if isinstance(master, torch.Tensor)]
        return sum(tensor.nbytes for tensor in (*masters, *self._slots())) if self.stage else super().least_bytes()
