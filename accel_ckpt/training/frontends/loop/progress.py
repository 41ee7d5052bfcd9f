"""What `resume` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Progress:
    """Where a resumed run stands.

    Attributes:
        path: The checkpoint that was loaded.
        step: The step that it was saved as.
        epoch: The epoch that `batches` goes on in, from 0. None if the checkpoint has no data position.
        samples: The samples that all ranks have seen in all epochs. None like `epoch`.
        metrics: Those given to the save.
    """

    path: Path
    step: int
    epoch: int | None
    samples: int | None
    metrics: Mapping[str, float]
