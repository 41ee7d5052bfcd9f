"""Marks that several tests share. `pyproject.toml` says what `wider` and `needs` mean."""

import pytest

needs_fault_injection = pytest.mark.needs("python", "3.11", "faults cannot be injected into its pathlib")
needs_dcp_options = pytest.mark.needs("torch", "2.13", "its DCP lacks options that this test saves with")
needs_same_best = pytest.mark.needs("torch", "2.13", "another checkpoint is the best, as with stock")
needs_fsdp2_full_state = pytest.mark.needs("accelerate", "1.16", "it has no FULL_STATE_DICT for FSDP2")
needs_fsdp2_optimizer_names = pytest.mark.needs("accelerate", "1.16", "it names no FSDP2 optimizer state")
needs_fsdp2_optimizer_load = pytest.mark.needs("accelerate", "1.16", "its own load restores no FSDP2 optimizer state")
needs_zero2_accumulation = pytest.mark.needs("accelerate", "1.16", "accumulate() fails under ZeRO-2")
needs_zero_option = pytest.mark.needs("deepspeed", "0.20", "it lacks or fails on this ZeRO option")
needs_newer_dtypes = pytest.mark.needs("safetensors", "0.8", "it lacks these types")
needs_trainer_on_cpu_ranks = pytest.mark.needs("transformers", "5", "its Trainer cannot run this on CPU ranks")
needs_data_skipping = pytest.mark.needs("transformers", "5", "its Trainer cannot skip data")
needs_data_position = pytest.mark.needs("transformers", "5", "its Trainer has no hook for the place in the data")
needs_newer_configs = pytest.mark.needs("transformers", "5", "its configs have other fields")
needs_fused_experts = pytest.mark.needs("transformers", "5", "its experts are one module each")


def wider_cases(values):
    """These values of one parameter, each marked `wider`."""
    return [pytest.param(value, marks=pytest.mark.wider) for value in values]
