"""What the launcher of this rank does with a signal. tests/clusters/launches.py tries each of these facts."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module

import psutil

_WITH_A_VALUE = re.compile(r"-[a-zA-Z]*?(?P<letter>[cmWX])(?P<value>.*)|--check-hash-based-pycs")
_USE_TORCHRUN = "Start the job with torchrun, which passes SIGTERM on and takes --shutdown-timeout."


@dataclass(frozen=True)
class Launcher:
    name: str
    seconds: int | None
    """The time between the SIGTERM that it forwards and its SIGKILL. None if it never kills the ranks."""
    passes_on: Collection[str]
    """The names of the signals that reach the ranks if they are sent to the command that the user has started."""
    remedy: str
    """For too few seconds, and for a SIGTERM that is not passed on."""


def launcher_of_this_rank() -> Launcher | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _torchrun()
    if _arguments_of("deepspeed.launcher.launch") is not None:
        return _deepspeed()
    if _is_under_accelerate():
        return _accelerate_alone()
    return None


def _torchrun() -> Launcher:
    """`accelerate launch` and others run torchrun inside their own process. Then only its variables configure it."""
    from torch.distributed.run import get_args_parser

    arguments = _arguments_of("torchrun", "torch.distributed.run", "torch.distributed.launch")
    options, _ = get_args_parser().parse_known_args(arguments or ["script"])
    name = "torchrun"
    if arguments is None and _is_under_accelerate():
        name = "accelerate launch"
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM").replace(" ", "").split(",")
    if "SIGTERM" not in handled:
        return Launcher(name, None, handled, "Add SIGTERM to --signals-to-handle, or to PET_SIGNALS_TO_HANDLE.")
    if not hasattr(options, "shutdown_timeout"):
        remedy = "Send SIGTERM to the ranks themselves, or install a torch whose torchrun has --shutdown-timeout."
        return Launcher(name, 30, handled, remedy)
    seconds = options.shutdown_timeout
    if seconds is None:
        seconds = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
    if arguments is None:
        return Launcher(name, seconds, handled, f"Set PET_SHUTDOWN_TIMEOUT to more seconds for {name}.")
    return Launcher(name, seconds, handled, "Give torchrun a longer --shutdown-timeout.")


def _deepspeed() -> Launcher:
    """The command starts `deepspeed.launcher.launch` on each node, and signals it only where it has used pdsh."""
    if _arguments_of("deepspeed", "ds", "deepspeed.launcher.runner") is None:
        return Launcher("deepspeed.launcher.launch", 30, ["SIGTERM"], _USE_TORCHRUN)
    remedy = f"{_USE_TORCHRUN} Or signal the child of `deepspeed`, which allows 30 s: pkill -TERM -P <its pid>."
    return Launcher("deepspeed", 30, [], remedy)


def _accelerate_alone() -> Launcher:
    """For one process, Accelerate skips torchrun. Its older releases have no handler, and newer ones a fixed limit."""
    remedy = "Start a single process with `python` itself, or with torchrun --nproc-per-node 1."
    if hasattr(import_module("accelerate.commands.launch"), "_terminate_process_tree"):
        return Launcher("accelerate launch", 5, ["SIGTERM"], remedy)
    return Launcher("accelerate launch", None, [], remedy)


def _is_under_accelerate() -> bool:
    modules = ("accelerate.commands.launch", "accelerate.commands.accelerate_cli")
    return _arguments_of("accelerate", "accelerate-launch", *modules) is not None


def _arguments_of(*programs: str) -> list[str] | None:
    """The arguments of the nearest ancestor that is Python running one of these scripts or modules."""
    for ancestor in psutil.Process().parents():
        try:
            line: list[str] = ancestor.cmdline()
        except psutil.Error:  # Another user's, so not the job's launcher.
            continue
        if not line or not os.path.basename(line[0]).lower().startswith("python"):
            continue
        words = _after_pythons_options(line[1:])
        if words and os.path.basename(words[0]) in programs:
            return words[1:]
    return None


def _after_pythons_options(words: list[str]) -> list[str]:
    """The script or the module, and its arguments. Options may be joined, as in `-um module` and `-Wignore`."""
    while words and words[0].startswith("-"):
        option, *words = words
        if with_value := _WITH_A_VALUE.fullmatch(option):
            if with_value["value"]:
                words.insert(0, with_value["value"])
            if with_value["letter"] in ("m", "c"):
                break
            words = words[1:]
    return words
