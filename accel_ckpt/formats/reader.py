"""What each format implements, so that every command works on it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field
from typing import ClassVar

from accel_ckpt.errors import Problem
from accel_ckpt.location import Location
from accel_ckpt.view import Groups, ModelView, OptimizerView


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    unproved: list[str] = field(default_factory=list)
    """Files that look whole, but have no checksum to prove it."""


@dataclass
class Reader(ABC):
    """One model's file or folder. A format sets `PARTS` or `SUFFIXES` and implements `view`; the rest is optional."""

    PARTS: ClassVar[re.Pattern[str] | None] = None
    """For a model that is a folder: the names of its files. Naming one of them means the folder."""
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    """For a model that is one file: how its name ends."""

    location: Location
    key: str | None = None
    """Which of `models()` to read. None is the first."""

    @classmethod
    def detect(cls, location: Location) -> bool:
        """Whether this file or folder is in the format, even if it is damaged."""
        if location.is_dir():
            return cls.PARTS is not None and any(map(cls.PARTS.fullmatch, location.names()))
        return location.name.endswith(cls.SUFFIXES)

    @abstractmethod
    def view(self, groups: Groups | None = None) -> ModelView:
        """Reads headers only. `groups` names the optimizer's parameters, for formats that do not."""

    def optimizer(self) -> OptimizerView | None:
        """For a format whose optimizer has files of its own, which `view` does not open."""
        return None

    def models(self) -> list[str]:
        """The keys of the models, in a format that can hold several."""
        return []

    def problems(self) -> list[Problem]:
        """Missing, cut and mixed-up files, as far as headers show. It may raise them as a DamageError instead."""
        self.view()
        return []

    def files(self) -> list[Location]:
        """The files or folders that can be checked apart from each other, each by its own reader's `check`."""
        return [self.location]

    def check(self, proved: Container[tuple[str, str]]) -> Findings:
        """Tests the format's own checksums, other than those of the (file, record) pairs in `proved`."""
        return Findings(unproved=[str(self.location)])
