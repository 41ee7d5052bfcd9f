"""Models that DeepSpeed cannot save itself: frozen engines, and modules that Accelerate does not hold.

They get the model-states files that DeepSpeed would write, with ZeRO-3's parts as frozen fragments.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.export.hf.save_rules import live_state
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.formats.zero.files import FRAGMENT_KEYS, fragments_in
from accel_ckpt.training.backends.base import Backend, Weight
from accel_ckpt.training.backends.deepspeed.internals import files as engine_files
from accel_ckpt.training.backends.deepspeed.internals import parameters as zero3
from accel_ckpt.training.backends.deepspeed.internals import splits
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.cluster.ranks import own_rank, world_size
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state.digests import Sharing, Span
from accel_ckpt.view import ModelView, Shape, clean_names

_FRAGMENTS, _SHAPES = FRAGMENT_KEYS[0]


class TagFolderBackend(Backend):
    def __init__(self, model: LiveModel) -> None:
        super().__init__(model)
        self.engine: Any = model.held if is_engine(model.held) else None
        self.split = splits.split_of(self.engine) if self.engine else None
        if self.engine:
            self.module, self.needs_all_ranks = self.engine.module, True
            self.library = "DeepSpeed"
            self.is_rank_specific = splits.differs_by_rank(self.engine) and not (self.split and model.trained)
            self.is_split = self.split is not None
        self.is_partitioned = any(map(zero3.is_partitioned, self.module.parameters()))
        self.layout = "ZeRO-3" if self.is_partitioned else "ZeRO-0"

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        return not is_prepared or runtime.uses_deepspeed

    @property
    def file_name(self) -> str:
        if self.is_rank_specific and not self.model.trained:
            return f"rank_{own_rank()}_states.pt"
        return f"zero_pp_rank_{own_rank()}_" * self.is_partitioned + "mp_rank_00_model_states.pt"

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        return self._save_to(writer, options.get("tag") or self.model.tag, options.get("client_state") or {})

    def save_weights(self, writer: Writer) -> str:
        return self._save_to(writer, self.model.tag, {})

    def _save_to(self, writer: Writer, tag: str, client_state: dict[str, Any]) -> str:
        if writer.rank == 0 or not self.file_name.startswith("mp_rank"):
            with writer.guard(tag):
                writer.save(str(Path(tag, self.file_name)), self._model_states() | client_state, reuse=True)
        return tag

    def _model_states(self) -> dict[str, Any]:
        partitioned = {name: p for name, p in self.module.named_parameters() if zero3.is_partitioned(p)}
        owners = {id(parameter): name for name, parameter in self.module.named_parameters()}
        every = dict(self.module.named_parameters(remove_duplicate=False))
        held = self.module.state_dict()
        # A wrapper's state dict may have other names than its parameters.
        known = {n: p for n, p in live_state(self.module).items() if id(p) in owners} | every
        for key in held.keys() & known.keys():
            if zero3.is_partitioned(known[key]):  # A small parameter stays gathered, and would be saved twice.
                held[key] = torch.empty(0, dtype=known[key].dtype)
        return {
            "module": held,
            "buffer_names": [key for key in held if key not in known],
            "shared_params": {key: owners[id(p)] for key, p in every.items() if owners[id(p)] != key},
            _SHAPES: {key: torch.Size(zero3.full_shape(p)) for key, p in partitioned.items()} or None,
            _FRAGMENTS: {key: zero3.local_fragment(p) for key, p in partitioned.items()} or None,
            "dp_world_size": world_size(),
            "mp_world_size": 1,
            **dict.fromkeys(("optimizer", "param_shapes", "lr_scheduler")),
            **dict.fromkeys(("global_steps", "global_samples", "skipped_steps"), 0),
        }

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        if (
            (files := saved.zero_shards) is None
            or files.has_optimizer_shards
            or files.is_partitioned != self.is_partitioned
        ):
            return False
        return not self.is_partitioned or (files.world == world and not self.model.trained)

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        state, live = engine_files.read_state(path / self.file_name), live_state(self.module)
        own_names = {clean: name for name, clean in clean_names(live).items()}
        saved = fragments_in(state)
        fragments = {clean: saved[name] for name, clean in clean_names(saved).items()}
        held = {
            own_names.get(clean, name): state["module"][name] for name, clean in clean_names(state["module"]).items()
        }
        with self.rewriting_weights(), torch.no_grad():
            self.module.load_state_dict(
                {n: v for n, v in held.items() if not zero3.is_partitioned(live.get(n))}, strict=False
            )
            for name, tensor in self.model.tensors.items():
                if zero3.is_partitioned(tensor) and name in fragments:
                    zero3.local_fragment(tensor).copy_(fragments[name])

    def view(self, saved: SavedModel, with_optimizer: bool) -> ModelView:
        if self.is_rank_specific:
            raise UnsupportedError(f"'{self.model.name}' is split in an unknown way, so it cannot be read by name.")
        return super().view(saved, with_optimizer)

    def index(self) -> ParameterIndex:
        """Of the model before it was split."""
        own = super().index()
        if (split := self.split) is None:
            return own
        shapes, ties = dict[str, Shape](), dict[str, str]()
        for index in splits.of_each_stage(self.engine, "index", own):
            for name, shape in index.shapes.items():
                whole = split.placements[name].whole if name in split.placements else shape
                shapes |= dict.fromkeys(split.whole_names(name), whole)
            for alias, owner in index.ties.items():
                pairs = zip(split.whole_names(alias), split.whole_names(owner), strict=False)
                ties |= {name: first for name, first in pairs if name != first}
        return ParameterIndex(shapes, ties)

    def state_names(self) -> dict[str, str]:
        names = super().state_names()
        return {name: self.split.whole_name(saved) for name, saved in names.items()} if self.split else names

    def _placed(self, tensor: torch.Tensor, span: Span) -> Span:
        """In a split model every rank vouches for what it holds, because rank 0 may have another value or none."""
        if self.split is None:
            return span
        placement = self.split.placements.get(self.model.names_by_id[id(tensor)])
        is_everywhere = not (placement or isinstance(tensor, torch.nn.Parameter) or self.engine.pipeline_parallelism)
        return span if is_everywhere else span._replace(sharing=Sharing.SHARD, placement=placement)

    def span_of(self, tensor: Any) -> Span | None:
        if not zero3.is_partitioned(tensor):
            return self._placed(tensor, Span.whole(tensor)) if self.split else super().span_of(tensor)
        try:
            fragment, numel = zero3.local_fragment(tensor), zero3.full_numel(tensor)
        except UnsupportedError:
            return None
        if self.is_rank_specific and not self.split:
            return Span.whole(fragment, Sharing.OWN)
        start = min(dist.get_rank(zero3.partition_group(tensor)) * fragment.numel(), numel)
        return self._placed(tensor, Span(fragment, 0, min(fragment.numel(), numel - start), start, numel))

    def weights(self) -> dict[str, Weight]:
        weights = super().weights()
        for name, tensor in self.model.tensors.items():
            if zero3.is_gathered(tensor) and (self.split or not self.is_rank_specific):
                weights[name] = weights[name]._replace(gathered=self._placed(tensor, Span.whole(tensor.data)))
        return weights

    def span_in_view(self, span: Span) -> Span | None:
        """Each tensor-parallel rank saves its own copies of what is not split. They drift, and a view has the first."""
        return None if self.split and self.split.repeats_whole_tensors and not span.placement else span

    def whole_state(self) -> dict[str, Any] | None:
        return None if self.is_partitioned or self.split else super().whole_state()

    def gathered(self) -> AbstractContextManager[None]:
        return zero3.gathered(self.module)

    def rewriting_weights(self) -> AbstractContextManager[None]:
        return zero3.rewriting_fragments(self.module, self.engine)
