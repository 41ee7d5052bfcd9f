"""Readies one Python process of the command. It imports no library before the script does."""

import os
from importlib import import_module
from typing import Any

from accel_ckpt.hooks.audit import on_each_event
from accel_ckpt.hooks.imports import when_imported
from accel_ckpt.rehearsal.inside import folders, services
from accel_ckpt.rehearsal.inside.shadow import Shadow
from accel_ckpt.rehearsal.records import Plan


def begin() -> None:
    plan = Plan.from_environment()
    shadow = Shadow(plan)

    def note_temporary(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp" and os.path.isdir(plan.folder):
            plan.tell("temporary", path=os.path.abspath(os.fsdecode(arguments[0])))

    def record(_: object) -> None:
        import_module("accel_ckpt.rehearsal.inside.recorder").Recorder(plan, shadow).hook()

    on_each_event(note_temporary)
    shadow.divert_files()
    folders.divert(shadow)
    services.switch_off(shadow, plan.folder)
    when_imported("torch", record)
    plan.tell("reached", pid=os.getpid())
