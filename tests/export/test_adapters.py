"""PEFT's adapters, from a live model's plan and through convert, against what save_pretrained writes."""

import copy
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from accel_ckpt import CheckpointCallback, CheckpointError, convert
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.plan import ExportPlan
from tests.export.test_plan import view_of
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import run_ranks
from tests.zoo.architectures import tiny
from tests.zoo.methods import LLAMA, METHODS, config_of
from tests.zoo.trial import OUTSIDE, assert_equal, configs_in, scrambled, tensors_in

ADAPTER = "adapter_model.safetensors"
KINDS = """adalora-pruned cartridge-frozen-tokens cpt lora-add-adapter lora-add-adapter-named lora-embeddings lora-named
lora-modules-to-save lora-outside lora-resized lora-resized-tied lora-several lora-trainable-tokens
multitask_prompt_tuning p_tuning p_tuning-lstm prefix_tuning-projected prompt_tuning vblora-top-k vera""".split()


def adapted(folder, kind):
    if f"peft-{kind.partition('-')[0]}" not in METHODS:
        pytest.skip(f"peft {peft.__version__} lacks this method")
    architecture, adapt = METHODS[f"peft-{kind}"]
    tiny(architecture).save_pretrained(folder / "base")
    return scrambled(adapt(getattr(transformers, architecture).from_pretrained(folder / "base")), everything=False)


def stock_checkpoint(folder, model):
    """As Accelerate writes one: every weight, and an optimizer that knows its parameters by position."""
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    return folder


def write(plan, view, folder):
    folder.mkdir(exist_ok=True)
    plan.write(view, folder, lambda _: None, "The model")


@pytest.mark.parametrize("kind", [*KINDS, "shira"])
def test_a_plan_gives_what_peft_saves_without_running_the_model(tmp_path, kind):
    model = adapted(tmp_path, kind)
    drawn, settings = torch.get_rng_state(), copy.deepcopy(model.peft_config)
    with mock.patch.object(torch.nn.Module, "__call__", side_effect=AssertionError("a forward pass")):
        plan = save_rules.plan_of(model, save_rules.index_of(model))
    files = {name: content for name, content in save_rules.config_files(model).items() if not name.startswith("base/")}
    plan = ExportPlan.from_json(plan.with_files(files, None).to_json(), "plan.json")
    write(plan, view_of({name: model.state_dict()[name] for name in plan.sources}), tmp_path / "ours")
    assert torch.equal(drawn, torch.get_rng_state())
    assert model.peft_config == settings
    model.eval().save_pretrained(tmp_path / "theirs")
    assert_equal(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    assert configs_in(tmp_path / "ours") == configs_in(tmp_path / "theirs")
    assert (tmp_path / "ours" / OUTSIDE).exists() == (kind == "lora-outside")


def test_a_plan_does_not_ask_the_hub_about_the_base(tmp_path):
    model = adapted(tmp_path, "lora")
    model.peft_config["default"].base_model_name_or_path = "some/base"
    with mock.patch("peft.utils.save_and_load.check_file_exists_on_hf_hub", side_effect=AssertionError("asked")):
        assert all("lora_" in name for name in save_rules.plan_of(model, save_rules.index_of(model)).sources)


@pytest.mark.parametrize("kind", KINDS)
def test_convert_takes_the_checkpoints_weights_and_only_the_configs_of_the_folder(tmp_path, kind):
    model = adapted(tmp_path, kind)
    model.save_pretrained(tmp_path / "start")
    shutil.copy(tmp_path / "base/config.json", tmp_path / "start")
    done = convert(stock_checkpoint(tmp_path / "saved", model), tmp_path / "out", config=tmp_path / "start")
    model.eval().save_pretrained(tmp_path / "theirs")
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))
    assert (tmp_path / "out" / OUTSIDE).exists() == (kind == "lora-outside")
    assert any("tensors of the base" in note for note in done.notes)


def test_convert_refuses_an_adapter_that_it_cannot_build_and_never_takes_an_older_file(tmp_path):
    model = peft.get_peft_model(tiny(LLAMA), config_of("LORA"))
    model.save_pretrained(tmp_path / "start")
    saved = stock_checkpoint(tmp_path / "saved", model)
    shutil.copy(tmp_path / "start" / ADAPTER, saved)
    with pytest.raises(CheckpointError, match="config of the adapter's base"):
        convert(saved, tmp_path / "out", config=tmp_path / "start")
    model.save_pretrained(saved)
    assert "PEFT saved in the checkpoint" in " ".join(convert(saved, tmp_path / "out").notes)
    assert_same_tensors(load_file(tmp_path / "out" / ADAPTER), load_file(saved / ADAPTER))


def test_what_trained_outside_the_adapter_loads_as_the_docs_show(tmp_path):
    model, tokens = adapted(tmp_path, "lora-outside"), torch.arange(8)[None]
    saved = stock_checkpoint(tmp_path / "saved", model)
    model.save_pretrained(tmp_path / "trainer")
    plan = save_rules.plan_of(model, save_rules.index_of(model))
    write(plan.only_outside(), view_of(model.state_dict()), tmp_path / "trainer")
    convert(tmp_path / "trainer", tmp_path / "carried")
    convert(saved, tmp_path / "converted", config=tmp_path / "trainer")
    for folder in (tmp_path / name for name in ("trainer", "carried", "converted")):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        loaded = peft.PeftModel.from_pretrained(base, folder)
        assert not torch.equal(loaded(tokens).logits, model(tokens).logits)
        result = loaded.load_state_dict(load_file(f"{folder}/trained_outside_adapter.safetensors"), strict=False)
        assert not result.unexpected_keys
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    (tmp_path / "trainer" / OUTSIDE).unlink()
    convert(tmp_path / "trainer", tmp_path / "carried", force=True)
    assert not (tmp_path / "carried" / OUTSIDE).exists()


def test_saved_adapters_are_all_carried_over_and_one_without_a_config_is_named(tmp_path):
    model = adapted(tmp_path, "lora-several")
    model.save_pretrained(tmp_path / "theirs")
    assert convert(tmp_path / "theirs", tmp_path / "out").notes == ()
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))
    shutil.rmtree(tmp_path / "theirs/ref")
    done = convert(stock_checkpoint(tmp_path / "saved", model), tmp_path / "one", config=tmp_path / "theirs")
    assert any("do not describe" in note and "lora_A.ref" in note for note in done.notes)


def train_unsharded(folder, kind):
    model = adapted(folder, kind)
    arguments = transformers.TrainingArguments(folder / "run", max_steps=1, use_cpu=True, report_to=[])
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[CheckpointCallback()]).train()
    model.save_pretrained(folder / "theirs")
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad and "lora_" not in name}


@pytest.mark.parametrize("kind", ["lora-outside", "lora-add-adapter-named"])
def test_from_a_trainers_checkpoint_convert_adds_what_only_the_rest_holds(tmp_path, kind):
    (outside,) = run_ranks(train_unsharded, 1, tmp_path, kind)
    convert(tmp_path / "run", tmp_path / "out")
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))
    assert_same_tensors(load_file(file) if (file := tmp_path / "out" / OUTSIDE).exists() else {}, outside)


def test_embeddings_are_kept_where_the_base_cannot_show_that_it_was_not_resized(tmp_path):
    model = adapted(tmp_path, "lora-resized")
    saved = stock_checkpoint(tmp_path / "saved", model)
    model.save_pretrained(tmp_path / "theirs")
    model.config.save_pretrained(tmp_path / "theirs")
    shutil.rmtree(tmp_path / "base")
    done = convert(saved, tmp_path / "out", config=tmp_path / "theirs")
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))
    assert any("embeddings were kept" in note for note in done.notes)


def test_the_head_that_trained_counts_and_not_the_one_that_the_bases_config_names(tmp_path):
    tiny(LLAMA).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, config_of("LORA", task_type="SEQ_CLS"))
    saved = stock_checkpoint(tmp_path / "saved", model)
    model.save_pretrained(tmp_path / "theirs")
    convert(saved, tmp_path / "out", config=tmp_path / "theirs")
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))


def test_an_adapter_inside_a_wrapper_is_found(tmp_path):
    model = adapted(tmp_path, "lora")
    wrapper = torch.nn.ModuleDict({"policy": model, "v_head": torch.nn.Linear(7, 1)})
    saved = stock_checkpoint(tmp_path / "saved", wrapper)
    model.save_pretrained(tmp_path / "theirs")
    convert(saved, tmp_path / "out", config=tmp_path / "theirs")
    assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))
    assert load_file(tmp_path / "out" / OUTSIDE).keys() == {"v_head.weight", "v_head.bias"}
