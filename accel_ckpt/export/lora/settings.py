"""What an adapter_config.json says about merging, and whether all that it says is understood."""

import math
import re
from dataclasses import dataclass
from typing import Any

from accel_ckpt.errors import UnsupportedError, escape, first_few
from accel_ckpt.versions import release_numbers

USE_PEFT = "Convert without --merge-lora, and try PEFT's merge_and_unload."
_UNDERSTOOD = """alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying fan_in_fan_out
init_lora_weights lora_alpha lora_bias modules_to_save peft_type peft_version r rank_pattern revision target_parameters
task_type trainable_token_indices use_dora use_rslora"""
_OF_NO_EFFECT = """astra_config corda_config eva_config exclude_modules inference_mode layers_pattern
layers_to_transform loftq_config lora_dropout lora_ga_config megatron_core modules_to_tie qalora_group_size
runtime_config target_modules target_modules_to_tie"""
"""Settings that do not affect a merge: how training starts or runs, and which layers have an adapter."""
_KNOWN = frozenset(f"{_UNDERSTOOD} {_OF_NO_EFFECT}".split())
_LEAVE_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that do not change the base. PiSSA and its like subtract an adapter from it."""


def changes_the_base(config: dict[str, Any]) -> bool:
    return str(config.get("init_lora_weights")).lower() not in _LEAVE_THE_BASE


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]
    origin: object
    """What an error calls the adapter."""

    def __post_init__(self) -> None:
        if (method := self.values.get("peft_type")) != "LORA":
            raise self.refusal(f"its method is {escape(method)}, and only LoRA is merged")
        # Each variant is off by default, and an empty section of settings would switch one on.
        unknown = [k for k, value in self.values.items() if k not in _KNOWN and value not in (None, False, [])]
        if unknown:
            raise self.refusal(f"its config sets {first_few(unknown)}, which accel_ckpt cannot merge")

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def refusal(self, cause: str, advice: str = USE_PEFT) -> UnsupportedError:
        return UnsupportedError(f"The adapter in {escape(self.origin)} cannot be merged: {cause}. {advice}")

    @property
    def class_name(self) -> str | None:
        """The class of the model that trained. PEFT records it only for an adapter without a task."""
        mapping = self.get("auto_mapping")
        name = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        return name.removeprefix("FSDP") if isinstance(name, str) else None

    def is_at_least(self, *release: int) -> bool:
        """Whether this release of PEFT, or a later one, saved it."""
        return release_numbers(str(self.get("peft_version"))) >= release

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        try:
            rank, alpha = (
                self._setting_for(target, "rank_pattern", "r"),
                self._setting_for(target, "alpha_pattern", "lora_alpha"),
            )
            return int(rank), float(alpha / (math.sqrt(rank) if self.get("use_rslora") else rank))
        except (re.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
            cause = f"its config gives no rank and alpha for {escape(target)} ({escape(error)})"
            raise self.refusal(cause, "Check its adapter_config.json.") from error

    def _setting_for(self, target: str, patterns: str, usual: str) -> Any:
        matches = (v for pattern, v in (self.get(patterns) or {}).items() if re.match(rf"(.*\.)?({pattern})$", target))
        return next(matches, self.values.get(usual, 8))

    def is_copied(self, name: str) -> bool:
        """Whether the tensor belongs to one of `modules_to_save`, of which PEFT trains a copy."""
        return any(f".{module}." in f".{name}" for module in self.get("modules_to_save") or ())

    def token_indices(self, module: str) -> Any:
        """The module's trainable tokens. None if they are listed by module, and not for this one."""
        if not isinstance(indices := self.get("trainable_token_indices"), dict):
            return indices
        return next((rows for ending, rows in indices.items() if f".{module}".endswith(f".{ending}")), None)
