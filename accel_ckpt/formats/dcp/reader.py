"""A torch.distributed.checkpoint folder as a model."""

import re
from collections.abc import Container
from functools import cached_property

from accel_ckpt.errors import (
    DamageError,
    Kind,
    Problem,
    UsageError,
    collecting_damage,
    damaged,
    escape,
    share_text,
    size_text,
)
from accel_ckpt.formats.dcp.folder import DcpFolder, read_dcp
from accel_ckpt.formats.names import DCP_SUFFIX, METADATA
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.reader import Findings, Reader
from accel_ckpt.location import expecting, read_ahead
from accel_ckpt.view import Groups, ModelView


class DcpReader(Reader):
    """Its files are checked as one, because only the metadata says where their chunks lie."""

    PARTS = re.compile(rf"{re.escape(METADATA)}|[^.].*{re.escape(DCP_SUFFIX)}")

    @cached_property
    def folder(self) -> DcpFolder:
        return read_dcp(self.location)

    def view(self, groups: Groups | None = None) -> ModelView:
        if not (views := self.folder.models()):
            raise UsageError(f"{escape(self.location)} holds no model, only optimizer state. Give its parent folder.")
        return views[self.key] if self.key is not None else next(iter(views.values()))

    def models(self) -> list[str]:
        return list(self.folder.models())

    def problems(self) -> list[Problem]:
        """Data files that are missing, or not as long as the metadata says."""
        problems: list[Problem] = []
        lengths = self.folder.lengths()
        read_ahead(refuse_placeholder, list(lengths))
        for file, end in lengths.items():
            with collecting_damage(problems):
                refuse_placeholder(file)
                if (size := file.size()) < end:
                    raise damaged(file, f"is cut short or has lost bytes: {share_text(size, end)}", kind=Kind.CUT_SHORT)
                if size > end:
                    raise damaged(file, f"has {size_text(size - end)} added, or is from another checkpoint")
        return problems

    def check(self, proved: Container[tuple[str, str]]) -> Findings:
        bad = {problem.file: problem for problem in self.problems()}
        items = [item for item in self.folder.items if str(item.file) not in bad]
        with expecting(item.span(turn, turn + 1) for turn, item in enumerate(items)):
            for item in items:
                try:
                    if str(item.file) not in bad:
                        item.open().check()
                except DamageError as error:
                    bad[str(item.file)] = error.problems[0]
        return Findings(list(bad.values()), [str(self.location / METADATA)])
