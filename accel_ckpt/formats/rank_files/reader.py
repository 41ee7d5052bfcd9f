"""A folder of `model_world_size_N_rank_R.pt` as a model."""

import re
from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any

from accel_ckpt.errors import (
    DamageError,
    Kind,
    Problem,
    UnsupportedError,
    collecting_damage,
    damaged,
    escape,
    first_few,
)
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.rank_files.optimizer import read_optimizer
from accel_ckpt.formats.rank_files.tensors import Joined, RankFile, join, swapped
from accel_ckpt.formats.reader import Findings, Reader
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.torch_archive.sharded import GATHER_YOURSELF, is_wrapped_tensor
from accel_ckpt.location import Location, read_ahead
from accel_ckpt.view import Groups, LazyTensor, ModelView, OptimizerView

_NAME = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d{0,4})_rank_(\d{1,6})\.pt")


class RankFilesReader(Reader):
    """The weights do not need the optimizer's files, which people often delete."""

    PARTS = _NAME

    def view(self, groups: Groups | None = None) -> ModelView:
        first: dict[object, LazyTensor] = {}
        weights = {name: first.setdefault(each.identity, each.tensor) for name, each in self._tensors.items()}
        buffers = {name for name, each in self._tensors.items() if not each.holders}
        return ModelView("FSDP rank files", weights, buffers=buffers if self._shards else set(), ranks=self._world)

    def optimizer(self) -> OptimizerView | None:
        if "optim" not in self._kinds:
            return None
        files = self._read("optim")
        if files[0].value is None:
            return None
        view = self.view()
        skipped = view.buffers | view.aliases().keys()
        parameters = {name: tensor.shape for name, tensor in view.weights.items() if name not in skipped}
        return read_optimizer(files, parameters, self._shards or [0])

    def check(self, proved: Container[tuple[str, str]]) -> Findings:
        findings = Findings()
        for kind in self._kinds:
            for file in self._files(kind):
                with collecting_damage(findings.problems):
                    if not check_structure(file, proved):
                        findings.unproved.append(str(file))
        if not findings.problems:
            try:
                self.optimizer()
            except DamageError as error:
                findings.problems += error.problems
            except UnsupportedError:  # Each file is sound, and nothing says that they belong together.
                findings.unproved.append(str(self.location))
        return findings

    def problems(self) -> list[Problem]:
        try:
            return super().problems()
        except UnsupportedError:  # Unknown is not damaged. `view` raises this for whoever needs the weights.
            return []

    @cached_property
    def _names(self) -> list[re.Match[str]]:
        return list(filter(None, map(_NAME.fullmatch, self.location.names())))

    @cached_property
    def _kinds(self) -> list[str]:
        return sorted({"model", *(name[1] for name in self._names)})

    @cached_property
    def _world(self) -> int:
        if len(worlds := sorted({int(name[2]) for name in self._names})) > 1:
            cause = f"holds the files of several saves, by {first_few(worlds)} ranks"
            raise damaged(self.location, cause, "Move each save's files to a folder of their own.", Kind.MIXED_UP)
        return worlds[0]

    def _files(self, kind: str) -> list[Location]:
        return [self.location / f"{kind}_world_size_{self._world}_rank_{rank}.pt" for rank in range(self._world)]

    def _read(self, kind: str) -> list[RankFile]:
        files = []
        problems: list[Problem] = []
        read_ahead(read_torch_file, self._files(kind))
        for rank, file in enumerate(self._files(kind)):
            with collecting_damage(problems):
                value, _, written_as = read_torch_file(file)
                original = f"{written_as}.pt"
                if original != file.name and _NAME.fullmatch(original):
                    raise swapped(file, original)
                files.append(RankFile(file, rank, value))
        if problems:
            raise DamageError(*problems)
        return files

    @cached_property
    def _tensors(self) -> dict[str, Joined]:
        files = [each._replace(value=_tensors_in(each)) for each in self._read("model")]
        names = {name: None for each in files for name in each.value}
        tensors = {name: join(name, [f._replace(value=f.value.get(name)) for f in files]) for name in names}
        if not any(each.holders for each in tensors.values()) and any(each.differs for each in tensors.values()):
            raise _unknown(self.location, "plain tensors that differ from rank to rank")
        return tensors

    @cached_property
    def _shards(self) -> list[int]:
        """The ranks that hold one copy of the model. Under HSDP the others repeat them."""
        return sorted({rank for each in self._tensors.values() for rank in each.holders})


def roles_in(folder: Location, names: Container[str]) -> list[str]:
    """The folders of the models in one step's folder, whose entries are `names`."""
    return [name for name in ("actor", "critic") if name in names and RankFilesReader.detect(folder / name)]


def _tensors_in(saved: RankFile) -> dict[str, Any]:
    entries = saved.value if isinstance(saved.value, Mapping) else {}
    found = {
        name: value
        for name, value in entries.items()
        if isinstance(name, str) and (isinstance(value, LazyTensor) or is_wrapped_tensor(value))
    }
    if not found:
        raise _unknown(saved.file, "no state dict")
    if any(name.endswith("_flat_param") for name in found):
        raise _unknown(saved.file, "FSDP's flat parameters, without their names")
    return found


def _unknown(place: Location, what: str) -> UnsupportedError:
    return UnsupportedError(f"{escape(place)} holds {what}. {GATHER_YOURSELF}")
