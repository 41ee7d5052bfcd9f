"""A rank's place in its data, as a checkpoint holds it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.state.feed import Trail
from accel_ckpt.training.state.loaders import RANKS_OWN

States = dict[str, Any]
RANK_FILE = "run_state/position_{}.pt"
TRAINER_FILE = "run_state/trainer_position.pt"


@dataclass
class DataPosition:
    """One rank's. It is saved as a plain dict, so its fields are part of the checkpoint's format."""

    epoch: int = 0
    samples: int = 0
    """Seen by all ranks in all epochs."""
    offset: int = 0
    """Samples of this epoch that were seen with another number of ranks or another batch size."""
    batches: int = 0
    """Taken in this epoch since then."""
    pieces: int = 0
    """Taken of the next batch, which Ulysses hands out in several."""
    world: int = 0
    data_world: int = 0
    stride: int = 0
    shuffle: States | None = None
    """The loader's generators: at the epoch's start if it has begun, else at the save."""
    start: States | None = None
    """The global generators at the epoch's start; None if it has not begun."""
    fetch: States | None = None
    """The global generators when the next batch was fetched ahead."""
    private: States | None = None
    """The collator's and the dataset's own generators at the save. `start` and `fetch` hold theirs under this name."""
    first: str | None = None
    """A digest of the epoch's first indices, to notice an order that does not come again."""
    ahead: tuple[int, int] | None = None
    """The number and a digest of a stream's batch that was fetched ahead, for the same purpose."""
    loader_state: States | None = None
    uncounted: int = 0
    """Batches that we passed over behind a stateful loader's back."""
    steps_to_skip: int = 0
    """Optimizer steps whose batches are still to be drawn and dropped."""
    has_end_to_run: bool = False
    """Whether the script had yet to run its code for the end of the epoch before this."""
    trail: Trail | None = None
    device_index: int | None = None
    """Of this rank's GPU, which Trainer's file of random states does not name."""
    steps_per_batch: int = 0
    """The most that `save_if_due` has followed on one batch; 0 until a batch has ended."""
    draws_after_saves: bool = False
    """Whether this rank has drawn between a save and the next batch. It then adds its generators to each save."""

    @property
    def seen(self) -> int:
        """Samples of this epoch."""
        return self.offset + self.batches * self.stride

    @property
    def has_begun(self) -> bool:
        return bool(self.seen or self.pieces)

    def next_epoch(self) -> "DataPosition":
        return DataPosition(
            epoch=self.epoch + 1,
            samples=self.samples,
            world=self.world,
            data_world=self.data_world,
            stride=self.stride,
            steps_to_skip=self.steps_to_skip,
            trail=self.trail.next_epoch() if self.trail else None,
            steps_per_batch=self.steps_per_batch,
            draws_after_saves=self.draws_after_saves,
        )

    def for_another_rank(self) -> "DataPosition":
        """What holds for the whole job, without what only the rank that saved it could use."""
        shared = replace(self, fetch=None, private=None, first=None, ahead=None, loader_state=None)
        return replace(shared, trail=None, device_index=None, draws_after_saves=False)


def read_position(folder: Path, saved_world: int, topology: Topology) -> DataPosition | None:
    """From this rank's file, or else from what holds for the whole job: another rank's file, or Trainer's."""
    own = RANK_FILE.format(topology.rank) if saved_world == topology.world else None
    for name in (own, *map(RANK_FILE.format, range(saved_world)), TRAINER_FILE):
        if name and (folder / name).is_file():
            saved = torch.load(folder / name, weights_only=False)
            position = DataPosition(**{key: saved[key] for key in saved.keys() & DataPosition.__annotations__})
            position.trail = Trail(**saved["trail"]) if saved.get("trail") else None
            if name == own:
                return position
            if position.shuffle:  # With one rank's generator, all would draw the same samples.
                position.shuffle = {
                    key: state for key, state in position.shuffle.items() if not key.startswith(RANKS_OWN)
                }
            return position.for_another_rank()
    return None
