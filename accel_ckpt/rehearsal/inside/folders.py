"""Wherever a script tells a library to save, the library gets the stand-in for that folder."""

from collections.abc import Callable
from typing import Any

from accel_ckpt.rehearsal.inside.patches import change_argument, change_attributes, stand_in
from accel_ckpt.rehearsal.inside.shadow import Shadow

MANAGER = "accel_ckpt.training.frontends.manager:CheckpointManager"
_SAVE_STATE = (
    f"{MANAGER}.save_state",
    "accelerate.accelerator:Accelerator.save_state",
    "transformers.trainer:Trainer.save_model",
    "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",
    "deepspeed.runtime.engine:DeepSpeedEngine.save_16bit_model",
)
_SAVE_WEIGHTS = {
    "torch:save": 1,
    "safetensors.torch:save_file": 1,
    "accelerate.accelerator:Accelerator.save_model": 1,
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": 0,
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained": 0,
    "peft.peft_model:PeftModel.save_pretrained": 0,
    "diffusers.models.modeling_utils:ModelMixin.save_pretrained": 0,
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained": 0,
}
"""With the position of the path."""
_READ_IN_C = ("safetensors:safe_open", "pyarrow:memory_map")
_OFF = ("mirror", "autosave", "keep_last", "keep_every", "keep_best", "keep_resumable")


def divert(shadow: Shadow) -> None:
    def configure(_: object, stock: Callable[..., None], /, **options: Any) -> None:
        options |= dict.fromkeys(_OFF)
        options["root"] = shadow.adopt(options.get("root"))
        stock(**options)

    def make_trainer(trainer: Any, stock: Callable[..., None], /, *given: Any, **named: Any) -> None:
        args = named.get("args") or next(iter(given[1:]), None)
        if args is not None:  # Unpickled arguments have not come through `__setattr__`.
            args.output_dir, args.report_to, args.push_to_hub = args.output_dir, [], False
        stock(*given, **named)

    stand_in("accel_ckpt.training.config:Config.__init__", configure)
    stand_in("transformers.trainer:Trainer.__init__", make_trainer)
    change_attributes(
        "transformers.training_args:TrainingArguments",
        output_dir=shadow.adopt,
        logging_dir=shadow.adopt,
        report_to=lambda _: [],
        push_to_hub=lambda _: False,
    )
    change_attributes(
        "accelerate.utils.dataclasses:ProjectConfiguration",
        project_dir=shadow.adopt,
        logging_dir=shadow.adopt,
        total_limit=lambda _: None,
    )
    for target in _SAVE_STATE:
        change_argument(target, 0, shadow.adopt)
    for target, position in _SAVE_WEIGHTS.items():
        change_argument(target, position, shadow.for_results)
    for target in _READ_IN_C:
        change_argument(target, 0, shadow.for_reading)
