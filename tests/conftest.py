import os
import re
from importlib.metadata import version
from platform import python_version

import pytest
from hypothesis import settings
from packaging.version import Version

os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

NOT_ON_CPU = "it cannot on CPU ranks"
# What the oldest supported libraries cannot do themselves: the release that the tests need, and why.
NEEDS_NEWER = [
    ("python", "3.11", r"test_faults|no_kill_loses|disk_that_is_full", "faults cannot be injected into its pathlib"),
    ("torch", "2.13", r"torchs_writers_is_replayed|side_by_side\[dcp", "its DCP lacks options that these save with"),
    ("torch", "2.13", r"grace_is_the_shortest", "its torchrun has no shutdown timeout to set"),
    ("torch", "2.13", r"what_retention_keeps|best_model_comes_back", "another checkpoint is the best, as with stock"),
    ("huggingface_hub", "1", r"the_hub_is_asked", "its client does not take the test's loopback address"),
    ("huggingface_hub", "1", r"test_matrix.*shuffled stream", "`datasets` is not installed beside it"),
    ("accelerate", "1.16", r"each_sabotage.*\[fsdp\]|on_disk\[fsdp\]", "it names no FSDP2 optimizer state"),
    ("accelerate", "1.16", r"pieces_of_a_batch", "it has no sequence parallelism"),
    ("accelerate", "1.16", r"each_back_end_resumes_from_each_other", "it has no FULL_STATE_DICT for FSDP2"),
    ("deepspeed", "0.20", r"at_the_call_is_on_disk\[zero2", "its accessor fails on this optimizer state"),
    ("transformers", "5", r"copy_lies_at_the_top|files_of_stock\[fsdp|sharded_trainers_resume", NOT_ON_CPU),
    ("transformers", "5", r"test_install.*(goes_on\[ddp|link_to_the_last|own_arguments)", NOT_ON_CPU),
    ("transformers", "5", r"any_to_any.*trainer_moves", NOT_ON_CPU),
    ("transformers", "5", r"test_histories|trainer_skips_data|skip_data\[callback", "its Trainer cannot skip data"),
    ("transformers", "5", r"test_zoo.*architectures|peft_merges\[tied-copy", "its configs have other fields"),
    ("peft", "0.22", r"resized_embeddings\[zero3-stock", "its own save fails under ZeRO-3"),
    ("torch", "2.7", r"boxes_are_those_that_torch_gives", "its distribute_tensor cannot cut without sending"),
    ("accelerate", "1.16", r"fsdp-full|other_type\[saver[23]", "it has no FULL_STATE_DICT for FSDP2"),
    ("accelerate", "1.16", r"we_and_stock_resume.*\[fsdp-", "its own load restores no FSDP2 optimizer state"),
    ("accelerate", "1.16", r"zero2-seedable-3|at_accumulation_boundaries", "accumulate() fails under ZeRO-2"),
    ("deepspeed", "0.20", r"test_deepspeed_options", "it has no such writers, and does not save those moments"),
    ("deepspeed", "0.20", r"other types-zero2", "it cannot broadcast them"),
    ("safetensors", "0.8", r"test_unusual_tensors.*(of safetensors|single-llama|future)", "it lacks these types"),
    ("deepspeed", "0.20", r"each_variant.*config[34]|back_again\[variants", "it lacks or fails on this ZeRO option"),
    ("deepspeed", "0.20", r"stock_deepspeed_loads.*zero3", "its stage 3 loader fails on several groups"),
    ("deepspeed", "0.20", r"stock_deepspeed_loads.*zero2", "its accessor then returns a moment for the masters"),
    (
        "transformers",
        "5",
        r"test_trainer.*(unbroken_runs_losses|plain_trainer)\w*\[(ddp|fsdp)",
        NOT_ON_CPU,
    ),
    ("transformers", "5", r"test_matrix.*(ddp|fsdp1?)(, |-)callback|test_model_files.*(ddp|fsdp)", NOT_ON_CPU),
    ("transformers", "5", r"test_fsdp.*(plain_trainer|beside_an_adapter)|under_trainer.*(ddp|fsdp)", NOT_ON_CPU),
    ("transformers", "5", r"trainer_examples.lora", "its schedule fails when DeepSpeed drops an empty group"),
    ("transformers", "5", r"transformers_loads.*autoep2-zero3", "its Mixtral has other weights than the sample's"),
    ("transformers", "5", r"test_merge.*peft_merges\[(transposed-)?experts", "its experts are one module each"),
    ("transformers", "5", r"test_merge.*embeddings\[fsdp", NOT_ON_CPU),
    ("transformers", "5", r"recover_resume.*trainer_goes_on.*\[(ddp|fsdp)", NOT_ON_CPU),
    ("transformers", "5", r"test_last_save.*(a_trainer|in_doubt|alone).*(ddp|fsdp)|test_status.*a_kill", NOT_ON_CPU),
    ("transformers", "5", r"test_autosave.*(by_trainer|only_the_model|unedited)", NOT_ON_CPU),
    ("transformers", "5", r"own_sigterm_save", "its Trainer has none"),
    (
        "transformers",
        "5",
        r"data_goes_on_by_samples|a_callback_ends_early",
        "its Trainer has no hook for the place in the data",
    ),
]


# Further instances of what other tests show, and the slowest launches. `make test-all` runs them too.
WIDER = [
    r"test_twin.*wider",
    r"test_autosave.*weights\[by_(manager-(ddp-ext4|zero3|fsdp-tmpfs)|trainer-(ddp|fsdp|zero3-ext4))",
    r"test_autosave.*(both_have_it\[(by_trainer|.*-(None|0))|too_small.*(by_trainer-(fsdp|ddp)|memory|by_manager-fsdp))",
    r"test_autosave.*(skipped_data\[by_trainer|storage_speaks|nodes_own_disks|only_the_model|a_link_in)|loses_an_autosave",
    r"test_restarts.*(launched|weights\[(zero3|fsdp)|any_node\[(modules|writing)|killed\[whole|still\[(stuck|slow-true))",
    r"test_restarts.*(own_loop|stopped_rank)",
    r"test_files_above_4_gib",
    r"test_last_save.*(on rank 1|zero2|options6|metrics|alone.*(0-ddp|zero3|fsdp)|due-fsdp|in-fsdp|fsdp1)",
    r"test_side_files.*first_step\[(ddp-True|zero2|zero3-False|fsdp-True|fsdp-full|fsdp1)",
    r"test_companions.*(each_export\[(fsdp-full|single))",
    r"test_zenflow|test_matrix.*(ZenFlow|CPU Adam)",  # They compile DeepSpeed's CPU Adam.
    r"test_other_base.*any_layout\[(fsdp|zero2)",
    r"test_command.*(examples_are_exact\[(accelerate|torchrun)|the_other_examples)",
    r"test_verdicts.*(is_exact\[(unedited-(zero3|ddp|fsdp)|loop-(fsdp1|ddp|zero3))|a_short_script.*loop|a_loss_without)",
    r"test_found_in_trl.*(DPO-(zero2|fsdp1|ddp)|RLOO|no_space\[fsdp)",
    r"test_streams_and_workers.*\[(wider|own, dispatched|own, persistent|packed)",
    r"test_trainer_data.*(its_state\[dispatched|exactly\[2-6|\[masking in workers|next_pass\[1)",
    r"test_steps_on_one_batch.*(3-5-6|1-1-1|never asks|left early|usual)",
    r"test_recover_resume.*\[(fsdp1|fsdp-(full|the|lora)|zero1|ddp|zero3|zero2-llama|single-(lora|mixtral))",
    r"test_exact_resume.*unbroken_runs\[ddp-(stateful-|stateful workers|split|dispatched|sharded|own|unprep|stream)",
    r"test_trainer.py.*unbroken_runs_losses\[(zero3-tied|fsdp-lora|ddp-mixtral|zero2)",
    r"test_trainer.py.*(we_from_its\[fsdp|comes_again\[zero2)",
    r"test_trainer_data.*unbroken_run\[(a dispatched|a sharded|seeded|a stream\]|a stream with)",
    r"test_proof.*each_sabotage.*\[(fsdp1?-full|zero2)",
    r"test_fsdp.*(is_proved\[fsdp1?-(False|full)|each_other\[fsdp1?-full|other_type\[fsdp1-)",
    r"test_libraries.*\[(embedding-zero|DPO)",
    r"test_any_to_any.*(between_back_ends\[mixtral|pieces_of_a_batch\[manager)",
    r"test_resharding.*within_rounding\[(zero1|fsdp)",
    r"test_background.*refuses_another\[(zero2|fsdp)",
    r"test_nodes.*another_order\[zero2",
    r"test_remote.*(over_a_thousand_keys|copies_to_and_from_a_bucket)",
    r"test_destinations.*(any_request.*\[(new|copy)|a_folder_gets\[(universal|ours))",
    r"test_mirror_commands.*no_kill.*\[(ours|plain)",
    r"test_examples.*(slurm|cannot_be_imported)",
    r"test_matrix.*(zero3, callback|fsdp1?, |zero3, manager)",
    r"test_doctor.*(in_a_bucket|faults_of_one_rank|leaves_nothing.(killed|loses))",
    r"test_missing_packages.*transformers",
    r"test_faults.*(background|without_rename)",
    r"test_epochs.*zero2-workers",
    r"test_exact_resume.*unbroken_runs\[(ddp-workers|zero2-seedable|ddp-augmented)",
    r"test_prune.*(its_own_down\[(fsdp|zero3-mixtral)|no_kill.*mountpoint|can_be_resumed\[.*(remove|cut_short))",
    r"test_fsdp.*each_other\[fsdp1-",
    r"test_diffusers.*the_example_resumes",
    r"test_any_to_any.*between_back_ends\[lora",
    r"test_examples.*trainer_examples\[lora",
    r"test_merge.*(is_proved\[(ddp|fsdp)|resized_embeddings\[(fsdp|zero2-ours|zero3-ours)|as_a_mean\[skip)",
    r"test_merge.*(peft_merges\[(convolutions\]|renamed|transposed|no-head)|needs_no_torch\[beside)",
    r"test_average.*(their_line\[ddp|of_the_output\[tied)",
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the wider tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        wider = [item for item in items if any(re.search(pattern, item.nodeid) for pattern in WIDER)]
        config.hook.pytest_deselected(items=wider)
        items[:] = [item for item in items if item not in wider]
    for library, release, pattern, reason in NEEDS_NEWER:
        if Version(installed := python_version() if library == "python" else version(library)) < Version(release):
            for item in (item for item in items if re.search(pattern, item.nodeid)):
                item.add_marker(pytest.mark.skip(reason=f"{library} {installed}: {reason}"))
