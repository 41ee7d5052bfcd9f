"""Loading a checked checkpoint into a Trainer whose model and optimizer have been prepared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.errors import CheckpointError
from accel_ckpt.export.hf import save_rules
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends import fsdp
from accel_ckpt.training.backends.models import LiveModel, is_fsdp1, unwrap
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Options
from accel_ckpt.training.load.apply import report_changes, restore_model, warn_of_divergence
from accel_ckpt.training.load.plan import LoadOptions, ModelLoadPlan, match
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng, schedules


def require_trainer_files(verified: VerifiedCheckpoint, args: Any) -> None:
    """A plain Trainer's folder shows by what it lacks that its save did not finish."""
    names = ["trainer_state.json"]
    if not (verified.manifest or args.save_only_model):
        names.append("rng_state_0.pth" if verified.world > 1 else "rng_state.pth")
        if not has_optimizer(verified):
            names.append("optimizer.pt")
    verified.require(names)


def saved_step(verified: VerifiedCheckpoint) -> int:
    """Transformers 4 reads its own state only after the optimizer's."""
    return int(read_json(LocalPath(verified.folder / "trainer_state.json"))["global_step"])


def has_optimizer(verified: VerifiedCheckpoint) -> bool:
    return any(name.startswith(("optimizer", "global_step")) for name in verified.names)


@dataclass
class TrainerReading:
    trainer: Any
    models: list[LiveModel]
    options: Options
    ranks: Cluster

    def resume(self, verified: VerifiedCheckpoint, load_optimizer_and_scheduler: Callable[[str], None]) -> None:
        trainer, model = self.trainer, self.models[0]
        if not has_optimizer(verified):
            if model.engine or model.is_fsdp:
                raise CheckpointError(
                    f"{verified.folder} holds only weights, as `save_only_model` leaves it, and a sharded job cannot "
                    "resume from that. Start a new run from it with from_pretrained."
                )
            logger.warning(f"{verified.folder} holds only weights: the optimizer and the schedule start again.")
        sources = match(
            verified, LoadOptions(self.models, self.options, with_optimizer=has_optimizer(verified)), self.ranks
        )

        def restore() -> None:
            for live in self.models:
                if live.name in sources:
                    self._restore_model(live, verified, sources[live.name])
            if not (model.engine or sources[model.name].change):
                load_optimizer_and_scheduler(str(verified.folder))
            elif not (model.engine and model.engine.lr_scheduler):  # An engine's own schedule came with it.
                if "scheduler.pt" in verified.names:
                    trainer.lr_scheduler.load_state_dict(torch.load(verified.folder / "scheduler.pt"))
                else:
                    schedules.fast_forward(trainer.lr_scheduler, saved_step(verified))
            warn_of_divergence(self.models, verified)

        batch = global_batch(trainer)
        self.ranks.agree("resume", restore, lambda _: report_changes(verified, sources, self.models, batch))

    def load_best(self, verified: VerifiedCheckpoint) -> None:
        model = self.models[0]
        sources = match(verified, LoadOptions(self.models, self.options, with_optimizer=bool(model.engine)), self.ranks)
        self.ranks.agree("load_best_model", lambda: self._restore_model(model, verified, sources[model.name]))

    def _restore_model(self, model: LiveModel, verified: VerifiedCheckpoint, source: ModelLoadPlan) -> None:
        trainer, folder, module = self.trainer, verified.folder, unwrap(model.held)
        if source.change or model.is_stored_as_engine:
            restore_model(model, verified, source, trainer.accelerator.scaler)
        elif model.is_fsdp and not (is_fsdp1(model) or source.is_exported):
            select = model.without_frozen if source.lacks_frozen and save_rules.has_adapters(module) else dict
            fsdp.load_model(trainer.accelerator, model, folder, source.path, select)
        elif (
            source.is_exported and not save_rules.has_adapters(module) and getattr(module, "hf_quantizer", None) is None
        ):
            # Trainer would load these by their names on disk, and silently miss every fused expert.
            kind: Any = type(module)
            dtypes = {tensor.dtype for tensor in model.tensors().values() if tensor.is_floating_point()}
            widest = reduce(torch.promote_types, dtypes)  # It casts all to one type, which must round none.
            module.load_state_dict(kind.from_pretrained(folder, dtype=widest).state_dict())
        else:
            type(trainer)._load_from_checkpoint(trainer, str(folder), *([model.held] if model.is_fsdp else []))


def load_random_states(trainer: Any, verified: VerifiedCheckpoint, stock: Callable[[str], None]) -> None:
    """Trainer names these files by the number of ranks, and leaves a new rank with the seed that all share."""
    rank, world = trainer.args.process_index, trainer.args.world_size
    first = "rng_state_0.pth" if verified.world > 1 else "rng_state.pth"
    if verified.world == world or (min(verified.world, world) > 1 and rank < verified.world):
        stock(str(verified.folder))
    elif first in verified.names:
        saved = _read(verified.folder / first)
        states = {
            "random_state": saved["python"],
            "numpy_random_seed": saved["numpy"],
            "torch_manual_seed": saved["cpu"],
        }
        rng.branch_off(states, rank)
        if rank == 0:
            rng.restore_host(states)


def _read(file: Path) -> dict[str, Any]:
    states: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=False)
    return states


def global_batch(trainer: Any) -> int:
    args = trainer.args
    return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)
