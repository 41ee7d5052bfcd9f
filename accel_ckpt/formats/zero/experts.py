"""The experts of DeepSpeed's MoE layer and of AutoEP. The model file leaves them out, or has only those of rank 0."""

import re
from dataclasses import replace
from functools import partial

from accel_ckpt.errors import as_damage
from accel_ckpt.formats.zero.affine import (
    AffineMap,
    autoep_placement,
    before_autoep,
    entries_in,
    name_before_autoep,
    placement_of,
)
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.formats.zero.join import Place, join_views, whole
from accel_ckpt.formats.zero.parallel import MOE, unknown_variant
from accel_ckpt.formats.zero.partitions import Holder, add_flat, empty_optimizer
from accel_ckpt.tiles import Placement
from accel_ckpt.view import LazyTensor, ModelView, StridedView

_MOE_NAME = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)(\d+)(\..*)")


class Experts:
    """The experts of one pipeline stage, or of the whole model. `parts` are its tensor-parallel ranks."""

    def __init__(self, parts: list[ZeroFiles]) -> None:
        self._parts, self._files = parts, parts[0]
        layers = self._files.model_state.get("ds_autoep_layers") or []
        if any("affine_maps" not in layer for layer in layers):
            raise unknown_variant(self._files.folder, MOE, "AutoEP has not recorded where its experts lie")
        self._paths = {layer["module_path"] for layer in layers}
        self._entries: dict[str, AffineMap] = {}
        for layer in layers:
            self._entries |= entries_in(layer["affine_maps"])
        self._rename = partial(name_before_autoep, layers=self._paths, names=self._files.model_state["module"])
        self._counts: dict[str, int] = {}
        """The number of experts in each MoE layer, by the prefix of their names."""

    def __contains__(self, name: object) -> bool:
        return name in self._entries or bool(_MOE_NAME.fullmatch(str(name)))

    def added_to(self, dense: ModelView) -> ModelView:
        """The whole model. `dense` has all the tensors other than experts, under DeepSpeed's names."""
        stored, trained, rename = self._stored(), self._trained(), self._rename
        dtypes = {rename(name): dtype for name, dtype in dense.dtypes.items()}
        # A router has two names. Only the one that the optimizer knows has the master.
        kept = {name: t for name, t in dense.weights.items() if not self._is_second_name(name)}
        dense = replace(dense, weights=kept, frozen=dense.frozen & kept.keys(), dtypes=dtypes)
        dense.missing = [rename(name) for name in dense.missing if not self._is_second_name(name)]
        dense.buffers = {name for name in dense.buffers if name in kept}
        view = join_views([(dense, lambda name: whole(kept[name], rename(name))), *trained])
        for name in self._entries:  # At stage 3 no file gives the experts' dtype, but the router has the same.
            if (dtype := dtypes.get(f"{name.rpartition('.experts.')[0]}.gate.weight")) is not None:
                view.dtypes[rename(name)] = dtype
        local_buffers = {_without_number(name) for name in self._files.model_state.get("buffer_names") or ()}
        for name, tensor in stored.items():
            view.dtypes[name] = tensor.dtype
            if name not in view.weights:
                view.weights[name] = tensor
                if _without_number(name) in local_buffers:
                    view.buffers.add(name)
                elif view.optimizer:
                    view.frozen.add(name)
        return view

    def _is_second_name(self, name: str) -> bool:
        """Whether it is the `gate.` alias of a tensor that the model file also has under `router.`."""
        for path in self._paths:
            if name.startswith(f"{path}.gate."):
                return name.replace(f"{path}.gate.", f"{path}.router.") in self._files.model_state["module"]
        return False

    def _stored(self) -> dict[str, LazyTensor]:
        """The experts' weights as the model held them, from the file that stages 0 to 2 write for each expert."""
        found: dict[str, LazyTensor] = {}
        pieces: list[tuple[ModelView, Place]] = []
        for file, count in self._files.expert_files():
            with as_damage("a file of one expert", file):
                for key, tensor in self._files.tensors_in(file).items():
                    name, _, number = key.rpartition(".")
                    if name in self._entries:
                        pieces.append(_one_expert(name, self._entries[name], int(number), tensor))
                    elif match := _MOE_NAME.fullmatch(key):
                        found[key] = tensor
                        self._counts[match[1]] = count
        if pieces:
            found |= join_views(pieces).weights
        return found

    def _trained(self) -> list[tuple[ModelView, Place]]:
        """The experts' master weights and optimizer state: a view for each flat tensor of each expert-parallel rank."""
        files = self._files
        found: list[tuple[ModelView, Place]] = []
        for index, shapes in enumerate(files.param_shapes):
            if not any(name in self for name in shapes):
                continue
            groups = self._holders(index)
            for rank, holders in enumerate(groups):
                view = ModelView("", {}, optimizer=empty_optimizer(files))
                add_flat(view, files, index, holders)
                found.append((view, partial(self._place, view, rank, len(groups))))
        return found

    def _holders(self, index: int) -> list[list[Holder]]:
        """For each expert-parallel rank, the ranks that share its flat tensor, tensor-parallel ones included."""
        files = self._files
        ranks = [Holder(part, rank) for rank in range(files.world) for part in self._parts]
        count = files.optimizer(0).counts[index]
        degree, rest = divmod(len(ranks), count)
        if rest or degree not in files.layout.experts:
            raise unknown_variant(files.folder, MOE, "its experts are split further, or are not in groups of their own")
        if files.layout.is_data_before_experts:
            return [ranks[rank * count :][:count] for rank in range(degree)]
        return [ranks[rank::degree] for rank in range(degree)]

    def _place(self, view: ModelView, rank: int, degree: int, name: str) -> Placement:
        if name in self._entries:
            return autoep_placement(name, self._entries[name], rank)
        if not (match := _MOE_NAME.fullmatch(name)):
            return whole(view.weights[name], self._rename(name))
        number = rank * (self._counts[match[1]] // degree) + int(match[2])
        return whole(view.weights[name], f"{match[1]}{number}{match[3]}")


def _one_expert(name: str, entry: AffineMap, number: int, tensor: LazyTensor) -> tuple[ModelView, Place]:
    shape = (1, *tensor.shape)
    local = Placement.one_box(placement_of(entry, 0).whole, shape, (number, 0, 0))
    return ModelView("", {name: StridedView(tensor, 0, shape)}), lambda _: before_autoep(name, local)


def _without_number(name: str) -> str:
    return _MOE_NAME.sub(r"\1\3", name)
