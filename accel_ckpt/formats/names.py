"""The names that Accelerate, Trainer, DeepSpeed and torch give their files."""

import re

TRAINER_STATE, LATEST, INDEX_SUFFIX = "trainer_state.json", "latest", ".index.json"
TRAINING_ARGUMENTS, GENERATION_CONFIG = "training_args.bin", "generation_config.json"
AUTOMATIC_FOLDER = "checkpoints"
"""Where Accelerate's automatic naming puts the checkpoints, below the project's folder."""
TORCH_SUFFIXES = (".pt", ".bin", ".pth", ".ckpt")
LIGHTNING_SUFFIX = ".ckpt"
"""Lightning gives it to a file, or under DeepSpeed and FSDP to a folder."""
LORA_STEM = "pytorch_lora_weights"
"""What diffusers names an adapter's file."""
SHARD_NUMBER = r"-\d+-of-\d+"
"""As in model-00001-of-00004.safetensors."""

STATE_FILE = re.compile(r"((bf16_)?zero_pp_rank_(\d+)_?)?mp_rank_\d+_(model|optim)_states\.pt")
"""DeepSpeed's. Group 2 is the precision's prefix, 3 the rank, and 4 "model" or "optim"."""
METADATA, DCP_SUFFIX = ".metadata", ".distcp"
RANK_RANDOM_STATE = re.compile(r"(random_states_|rng_state_)(\d{1,6})(\.pkl|\.pth)")
_CUSTOM_STATE = r"custom_checkpoint_\d+\.pkl"

STOCK_FILE = re.compile(
    r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth|trainer_state\.json|(optimizer|scheduler)(_\d+)?\.(bin|pt)"
)
STOCK_FOLDER = re.compile(r"pytorch_model(_fsdp)?(_\d+)?|global_step\d+|optimizer_\d+|model_and_optim")
"""A folder is a stock checkpoint if it holds a `STOCK_FILE` or a `STOCK_FOLDER`."""
STOCK_STATE = re.compile(
    rf"{STOCK_FILE.pattern}|{_CUSTOM_STATE}|scaler\.pt|dl_state_dict(_\d+)?\.(bin|pt)|optimizer_\d+|model\.safetensors"
)
"""What a stock checkpoint holds beside its models."""
COUNTED_BY_STOCK = re.compile(rf"{RANK_RANDOM_STATE.pattern}|{_CUSTOM_STATE}|{STATE_FILE.pattern}")
"""Files that stock loaders find by pattern, so that those of a replaced checkpoint would pass for the new one's."""
CLOSING_FILES = frozenset({TRAINER_STATE, "random_states_0.pkl"})
"""What Trainer and Accelerate write last."""
FOR_RESUMING = re.compile(
    r"(optimizer|scheduler|sampler|scaler|dl_state_dict)(_\d+)?\.(bin|pt)|optimizer_\d+/.*"
    r"|random_states_\d+\.pkl|rng_state(_\d+)?\.pth|run_state/(position_|loader_|rank_|trainer_position).*"
)
"""The files that hold no weights."""
WEIGHTS_FILE = re.compile(
    rf"((adapter_|pytorch_|diffusion_pytorch_)?model|{LORA_STEM})({SHARD_NUMBER})?\.(safetensors|bin)(\.index\.json)?"
)
WEIGHTS_NAMES = [
    f"{stem}.{ending}"
    for stem in ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
    for ending in ("safetensors.index.json", "safetensors", "bin.index.json", "bin")
]
"""What `from_pretrained` looks for."""
SETTINGS_FILE = re.compile(
    r"((adapter_|generation_|(audio_)?tokenizer_|(video_)?preprocessor_|processor_)?config|tokenizer|tekken"
    r"|special_tokens_map|added_tokens|normalizer|chat_template|vocab)\.json|(vocab|merges)\.txt|chat_template\.jinja"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm)\.model|tokenizer\.model\.v\d+|(source|target)\.spm|bpe\.codes"
)
"""The exact names of the configs and tokenizer files that `save_pretrained` writes."""


def series_of(name: str) -> str:
    """A key that is equal for names that differ only in their numbers."""
    return re.sub(r"\d+", "0", name)
