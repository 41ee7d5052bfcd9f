"""DeepSpeed's universal checkpoint: one folder for each parameter, for jobs that reshard without the manager."""

from typing import Any

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.errors import UnsupportedError, UsageError, as_damage, escape, first_few
from accel_ckpt.formats.records import checking
from accel_ckpt.formats.torch_archive.pickles import UnknownObject
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.torch_archive.write import PickledCall, write_torch_file
from accel_ckpt.formats.zero.files import OPTIMIZER_STATES
from accel_ckpt.formats.zero.shards import read_zero
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store.destination import Destination, copy_file, create, require_space, write_new
from accel_ckpt.threads import in_threads
from accel_ckpt.view import LazyTensor, OptimizerView, cast

ENTRIES = ("zero", "latest_universal", "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_THREADS = 8
"""More than there may be cores: most are waiting for a small file to be flushed."""
_GLOBAL_KEYS = ("dynamic_loss_scale", "overflow", "clip_grad", "ds_version")
_LOSS_SCALERS = [f"deepspeed.runtime.fp16.loss_scaler.{name}" for name in ("LossScaler", "DynamicLossScaler")]


class Universal:
    def __init__(self, model: SavedModel) -> None:
        files = model.zero_shards
        if files is None or not files.has_optimizer_shards:
            where = escape(model.location)
            raise UsageError(f"{where} has no ZeRO optimizer, which is what a universal checkpoint holds.")
        if files.layout.is_split:
            raise UnsupportedError(
                f"{escape(model.location)} is {files.layout}, for which accel_ckpt writes no universal checkpoint. "
                "Resume it with the manager, or use DeepSpeed's ds_to_universal."
            )
        self._files = files
        self._view = read_zero(files)  # With the engine's own names, which its loader looks for.
        self._optimizer = self._view.optimizer or OptimizerView([])
        if any(map(files.keeps_momentum_whole, range(len(files.optimizer(0).masters)))):
            raise UnsupportedError(
                f"{escape(model.location)} holds Muon's momentum_buffer, which DeepSpeed's universal loader "
                "lays out wrongly at stages 1 and 2. Resume it with the manager."
            )
        if opaque := self._optimizer.opaque:
            raise UsageError(
                f"{escape(model.location)} holds the optimizer state {first_few(opaque)}, which cannot be split by "
                "parameter, as a universal checkpoint needs. Resume it with the manager, on as many ranks as saved it."
            )
        self._is_stage_3 = files.optimizer(0).stage == 3
        self.tensors: dict[str, LazyTensor] = {}
        self._steps: dict[str, Any] = {}
        for name in (name for group in self._optimizer.groups for name in group.names):
            slots = {"fp32": cast(self._view.weights[name], BY_NAME["float32"]), **self._optimizer.slots.get(name, {})}
            if any("/" in part or "\0" in part or part in ("", ".", "..") for part in (name, *map(str, slots))):
                raise UsageError(f"'{escape(name)}' or one of its slots cannot name a file.")
            self.tensors |= {f"zero/{name}/{slot}.pt": tensor for slot, tensor in slots.items()}
            scalars = self._optimizer.scalars.get(name, {})
            if "step" in scalars and not self._is_stage_3:
                self._steps[f"zero/{name}/step.pt"] = scalars["step"]

    def write(self, folder: Destination, advance: ProgressCallback) -> None:
        def write(file: tuple[str, Any]) -> None:
            name, value = file
            with create(folder / name) as stream:
                write_torch_file(stream, value, advance)

        require_space(folder, sum(tensor.nbytes for tensor in self.tensors.values()))
        # As ds_to_universal has it: bare tensors at stage 3, dicts below.
        payloads = {name: tensor if self._is_stage_3 else {"param": tensor} for name, tensor in self.tensors.items()}
        with checking(self.tensors.values()):
            files = payloads | self._steps | {"zero/optimizer_state.pt": self._global_state()}
            in_threads(write, files.items(), _THREADS)
        model_file = self._files.model_file(0)
        read_torch_file(model_file).check()
        copy_file(model_file, folder / model_file.name)
        write_new(folder / "latest_universal", b".")  # The folder is its own tag.

    def _global_state(self) -> dict[str, Any]:
        first, file = self._files.optimizer(0), self._files.optimizer_file(0)
        with as_damage(OPTIMIZER_STATES, file):
            saved = read_torch_file(file).value["optimizer_state_dict"]
            state = {key: saved[key] for key in _GLOBAL_KEYS if key in saved}
            if isinstance(scaler := saved.get("loss_scaler"), UnknownObject) and scaler.origin in _LOSS_SCALERS:
                state["loss_scaler"] = PickledCall(scaler.origin, state=scaler.fields)
        inner = {"state": {0: {"step": first.states[0].get("step", 0)}}, "param_groups": first.param_groups}
        return state | {"param_groups": first.param_groups, "optimizer_state_dict": inner}

    def warnings(self) -> list[str]:
        """How to load it, and the known faults of DeepSpeed's loader that affect this checkpoint."""
        groups, found = self._optimizer.groups, []
        differing = {key for g in groups for key, value in g.options.items() if value != groups[0].options.get(key)}
        slots = {slot for named in self._optimizer.slots.values() for slot in named}
        if frozen := sorted(self._view.frozen):
            found.append(f"It does not restore frozen parameters ({first_few(frozen, 3)}): load those first.")
        if self._is_stage_3 and differing:
            found.append(f"At stage 3 it gives every group the first group's {first_few(sorted(map(str, differing)))}.")
        if self._is_stage_3 and len(self._files.optimizer(0).masters) > 1:
            found.append("At stage 3 it shares one step counter among the groups, so Adam's count runs fast.")
        if self._is_stage_3 and slots != {"exp_avg", "exp_avg_sq"}:
            found.append("At stage 3 it knows only Adam's slots, and this optimizer has others.")
        stages = "stage 3" if self._is_stage_3 else "stages 1 and 2"
        lead = f'DeepSpeed loads this at {stages}, with "checkpoint": {{"load_universal": true}} in its config.'
        return [lead, *(f"Warning about DeepSpeed's loader: {text}" for text in found)]
