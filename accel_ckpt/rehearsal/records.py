"""What a rehearsal and the processes of its command tell each other, through files in its temporary folder."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

VARIABLE = "ACCEL_CKPT_REHEARSAL"
"""Names the file with the plan."""
Event = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """For one start of the command."""

    folder: str
    """Holds this start's plan and events."""
    shadow: str
    """Stands in for the root of the file system, for all that the command must not change."""
    steps: int
    """The number of steps before the save, and again after it."""
    checkpoint: str | None = None
    """The checkpoint to resume from. Without one, this start saves."""
    saved_step: int = 0

    @property
    def file(self) -> Path:
        return Path(self.folder, "plan.json")

    def write(self) -> None:
        os.makedirs(self.folder)
        self.file.write_text(json.dumps(asdict(self)))

    @classmethod
    def from_environment(cls) -> "Plan":
        return cls(**json.loads(Path(os.environ[VARIABLE]).read_text()))

    def tell(self, kind: str, **facts: Any) -> None:
        """Each process has a file of its own, since appending is not atomic on a network's disk."""
        with Path(self.folder, f"{os.uname().nodename}-{os.getpid()}.events").open("a") as file:
            file.write(json.dumps({"kind": kind, **facts}) + "\n")


class Events:
    """The events of one start, in the order in which each process wrote them."""

    def __init__(self, plan: Plan) -> None:
        self._folder = Path(plan.folder)
        self._bytes_read: dict[Path, int] = {}
        self._by_kind: dict[str, list[Event]] = {}

    def read_on(self) -> None:
        for path in sorted(self._folder.glob("*.events")):
            with path.open("rb") as file:
                file.seek(self._bytes_read.setdefault(path, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._bytes_read[path] += len(line)
                    event = json.loads(line)
                    self._by_kind.setdefault(event["kind"], []).append(event)

    def __getitem__(self, kind: str) -> list[Event]:
        return self._by_kind.get(kind, [])
