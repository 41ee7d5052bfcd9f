"""The part of `recover`'s report that says what is left of a training state that could not be made whole."""

from dataclasses import dataclass

from accel_ckpt.errors import as_damage, first_few
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.store.folder import MODEL_INFO


@dataclass(frozen=True)
class Remains:
    """What a job finds when it resumes from a checkpoint that is not whole.

    Attributes:
        step: The optimizer steps taken, or None if nothing tells.
        world_size: The number of ranks that saved it.
        rewritten: For each weights file that was made anew, the layout that the model was saved in.
        fresh: For each optimizer's file that has gaps, the parameters whose state is lost, by name or position.
        lost_files: The files of which nothing is left.
    """

    step: int | None
    world_size: int
    rewritten: dict[str, str]
    fresh: dict[str, list[str]]
    lost_files: list[str]

    def losses(self) -> list[str]:
        """One sentence for each part of the state that is lost."""
        notes = []
        for file, names in self.fresh.items():
            notes.append(f"The optimizer starts afresh for {len(names)} parameters of {file}: {first_few(names)}.")
        for file in self.lost_optimizers:
            notes.append(f"Nothing is left of {file}, so that optimizer starts afresh.")
        if others := [name for name in self.lost_files if name not in self.lost_optimizers]:
            notes.append(f"Nothing is left of {first_few(others, 10)}, so a job goes on without that state.")
        return notes

    @property
    def lost_optimizers(self) -> list[str]:
        return [name for name in self.lost_files if name.startswith("optimizer")]


def read_remains(report: Location) -> Remains | None:
    with as_damage("a report of recover", report):
        found = read_json(report).get("remains")
        if found is None:
            return None
        return Remains(**{key: found[key] for key in Remains.__annotations__})


def engine_file(model: str) -> str:
    """The file in which `recover` saves a DeepSpeed engine's step counts, loss scale and scheduler state."""
    return f"{MODEL_INFO}/{model}/engine.bin"
