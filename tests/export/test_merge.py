"""`merge_lora`, against PEFT's own merge and against the outputs of the model with its adapter."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from accel_ckpt import CheckpointCallback, CheckpointError, CheckpointManager, convert, prune
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.hf.decoders import DECODERS
from accel_ckpt.export.lora import tensors
from accel_ckpt.export.lora.architecture import SAVED_AS_TRAINED
from tests.export.test_adapters import stock_checkpoint
from tests.export.test_plan import view_of
from tests.support import data, files, jobs
from tests.support.arguments import new_arguments
from tests.support.marks import needs_fused_experts, needs_newer_configs, needs_trainer_on_cpu_ranks, wider_cases
from tests.support.ranks import run_ranks
from tests.zoo.architectures import VOCABULARY, tiny
from tests.zoo.methods import LLAMA, TIED, config_of

GPT2, MOE = "GPT2LMHeadModel", "Qwen3MoeForCausalLM"
TOKENS = torch.arange(1, 9)[None]
EXPERTS = {"target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}
KINDS = {
    "plain": (LLAMA, {}),
    "rslora": (LLAMA, {"use_rslora": True, "lora_alpha": 5}),
    "patterns": (LLAMA, {"rank_pattern": {r"1\.self_attn.q_proj": 3}, "alpha_pattern": {"v_proj": 20}}),
    "dora": (LLAMA, {"use_dora": True, "target_modules": ["q_proj", "up_proj", "embed_tokens"]}),
    "embeddings": (LLAMA, {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies": (LLAMA, {"modules_to_save": ["lm_head", "norm"]}),
    "resized": (LLAMA, {"resized": True}),
    "tied": (TIED, {}),
    "tied-resized": (TIED, {"resized": True}),
    "tied-copies": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-tokens": (TIED, {"trainable_token_indices": [7, 1, 5]}),
    "tokens": (LLAMA, {"trainable_token_indices": {"embed_tokens": [2, VOCABULARY + 1]}, "resized": True}),
    "conv1d": (GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d-dora": (GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "biases": ("OPTForCausalLM", {"bias": "all", "lora_bias": True}),
    "convolutions-dora": (
        "ResNetForImageClassification",
        {"target_modules": ["convolution"], "task_type": None, "use_dora": True, "modules_to_save": ["normalization"]},
    ),
    "new-head": (LLAMA, {"task_type": "SEQ_CLS", "head": "LlamaForSequenceClassification"}),
    "prefix": (
        "BertModel",
        {"task_type": "SEQ_CLS", "head": "BertForSequenceClassification", "target_modules": ["key"]},
    ),
    "seq2seq": ("T5ForConditionalGeneration", {"task_type": "SEQ_2_SEQ_LM", "target_modules": ["q", "wo"]}),
    "beside-experts": (MOE, {}),
}
NEWER_KINDS = {
    "tied-copy": (TIED, {"modules_to_save": ["embed_tokens"], "resized": True}),
    "experts": (MOE, EXPERTS),
    "transposed-experts": ("GptOssForCausalLM", EXPERTS),
}
WIDER_KINDS = {
    "convolutions": ("ResNetForImageClassification", {"target_modules": ["convolution"], "task_type": None}),
    "no-head": (LLAMA, {"task_type": "FEATURE_EXTRACTION", "head": "LlamaModel"}),
    "renamed": ("LlavaForConditionalGeneration", {}),
}
PEFT_MERGES_WRONGLY = {
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-both": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d-and-linear": (GPT2, {"target_modules": ["attn.c_proj", "lm_head"]}),
}
"""It adds an update to the tensor that two layers share, though only one of them had it in training."""


def load_base(folder, head, resized=False):
    labels = {"num_labels": 3} if "Sequence" in head else {}
    base = getattr(transformers, head).from_pretrained(folder / "base", **labels)
    if resized:
        base.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    return base


def adapted(folder, kind="plain", dtype=torch.float32, **changes):
    """A model whose base is saved in `base`, and whose adapter, in `adapter`, is as if it had trained."""
    architecture, settings = (KINDS | NEWER_KINDS | WIDER_KINDS | PEFT_MERGES_WRONGLY)[kind]
    settings = settings | changes
    head, resized = settings.pop("head", architecture), settings.pop("resized", False)
    if lacking := settings.keys() - peft.LoraConfig.__dataclass_fields__.keys():
        pytest.skip(f"peft {peft.__version__} lacks {lacking}")
    torch.manual_seed(0)
    tiny(architecture).to(dtype).save_pretrained(folder / "base", max_shard_size="30KB")
    model = peft.get_peft_model(load_base(folder, head, resized), config_of("LORA", **settings))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 10
    model.eval().save_pretrained(folder / "adapter")
    return model


@torch.no_grad()
def outputs_of(model):
    name = type(model.get_base_model() if isinstance(model, peft.PeftModel) else model).__name__
    if name.startswith("ResNet"):
        return model(pixel_values=torch.linspace(-1, 1, 3072).view(1, 3, 32, 32))[0]
    return model(input_ids=TOKENS, **({"decoder_input_ids": TOKENS} if name.startswith("T5") else {}))[0]


def assert_same_outputs(folder, model):
    loaded, info = type(model.get_base_model()).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(outputs_of(loaded), outputs_of(model), atol=1e-4, rtol=1e-4)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_folder(ours, theirs, **tolerance):
    torch.testing.assert_close(tensors_in(ours), tensors_in(theirs), **(tolerance or {"atol": 1e-6, "rtol": 1e-6}))
    configs = [{file.name: settings_in(file) for file in folder.glob("*config.json")} for folder in (ours, theirs)]
    assert configs[0] == configs[1]


def settings_in(file):
    """`from_pretrained` repeats the dtype in each part's config, while a merge keeps the base's config as it is."""
    settings = json.loads(file.read_text())
    for name, part in settings.items():
        if name.endswith("_config") and isinstance(part, dict) and "dtype" in part:
            assert part.pop("dtype") == settings["dtype"]
    return settings


def edit_config(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def refusal(folder, source="adapter", **options):
    with pytest.raises(CheckpointError) as raised:
        convert(folder / source, folder / "refused", merge_lora=True, **options)
    assert not (folder / "refused").exists()
    return str(raised.value)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that blocks and panels end within the rows of a tiny model's weights."""
    monkeypatch.setattr("accel_ckpt.view.BLOCK", 4 * 701)
    monkeypatch.setattr(tensors, "BLOCK", 4 * 97)
    monkeypatch.setattr(tensors, "_PANEL", 90)


@pytest.mark.parametrize(
    "kind",
    [
        *KINDS,
        *wider_cases(WIDER_KINDS),
        pytest.param("tied-copy", marks=needs_newer_configs),
        pytest.param("experts", marks=needs_fused_experts),
        pytest.param("transposed-experts", marks=[pytest.mark.wider, needs_fused_experts]),
    ],
)
def test_an_adapters_folder_and_a_whole_checkpoint_give_what_peft_merges(tmp_path, kind, small_blocks):
    model = adapted(tmp_path, kind)
    convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True)
    assert_same_outputs(tmp_path / "ours", model)
    (tmp_path / "whole").mkdir()
    torch.save(model.state_dict(), tmp_path / "whole/pytorch_model.bin")
    notes = convert(tmp_path / "whole", tmp_path / "held", merge_lora=True, config=tmp_path / "adapter").notes
    assert "The adapter was merged into the base that the checkpoint holds." in notes
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert_same_folder(tmp_path / "held", tmp_path / "theirs")


@pytest.mark.parametrize("kind", PEFT_MERGES_WRONGLY)
def test_tied_weights_give_the_outputs_of_the_model_that_trained(tmp_path, kind):
    model = adapted(tmp_path, kind)
    notes = convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True).notes
    assert_same_outputs(tmp_path / "ours", model)
    is_tied = json.loads((tmp_path / "ours/config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (kind == "tied-both") == ("no longer tied" not in " ".join(notes))


def test_a_16_bit_base_keeps_its_type_unless_another_is_asked_for(tmp_path):
    model = adapted(tmp_path, "copies", torch.bfloat16, use_dora=True)
    convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True)
    convert(tmp_path / "adapter", tmp_path / "wide", merge_lora=True, dtype="float32", max_shard_size="50KB")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs", atol=0, rtol=2**-7)
    assert (tmp_path / "wide/model.safetensors.index.json").exists()
    assert_same_outputs(tmp_path / "wide", model.float())


def test_old_spellings_stale_buffers_and_a_pickled_base_are_read(tmp_path):
    model = adapted(tmp_path, "prefix")
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): t for name, t in take_base_weights(tmp_path).items()
    }
    torch.save(weights | {"embeddings.position_ids": torch.arange(4)}, tmp_path / "base/pytorch_model.bin")
    convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True)
    assert_same_outputs(tmp_path / "ours", model)


def take_base_weights(folder):
    """The base's weights, whose files it deletes."""
    state = tensors_in(folder / "base")
    for file in folder.glob("base/model*"):
        file.unlink()
    return state


def test_a_model_with_code_of_its_own_is_merged_by_its_names(tmp_path):
    model = adapted(tmp_path)
    edit_config(tmp_path / "base/config.json", model_type="own", auto_map={"AutoModel": "modeling_own.Own"})
    (tmp_path / "base/modeling_own.py").write_text("raise SystemExit")
    convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True)
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    assert (tmp_path / "ours/modeling_own.py").exists()


@pytest.mark.parametrize("kind", DECODERS)
def test_each_listed_decoder_is_as_transformers_saves_it(kind):
    decoder, model = DECODERS[kind], tiny(DECODERS[kind].name)
    config, index = model.config.to_dict(), save_rules.index_of(model)
    assert (type(model.config)().tie_word_embeddings, config["model_type"]) == (decoder.is_tied, kind)
    ours, theirs = decoder.plan_of(config, view_of(model.state_dict()).weights), save_rules.plan_of(model, index)
    weights = view_of(model.state_dict())
    tensors = [{n: t.numpy().tolist() for n, t in plan.apply(weights)[""].items()} for plan in (ours, theirs)]
    assert (ours.index, ours.index_metadata, tensors[0]) == (index, theirs.index_metadata, tensors[1])
    assert decoder.transposed(index.shapes) == {n for n, m in model.named_modules() if type(m).__name__ == "Conv1D"}


@pytest.mark.parametrize("name", SAVED_AS_TRAINED)
def test_each_further_listed_model_keeps_the_meaning_of_its_names_when_saved(tmp_path, name):
    (model := tiny(name)).save_pretrained(tmp_path)
    live, saved = model.state_dict(), tensors_in(tmp_path)
    assert (shared := live.keys() & saved.keys()) and all(torch.equal(live[key], saved[key]) for key in shared)
    assert not any(type(module).__name__ == "Conv1D" for module in model.modules())


@pytest.mark.parametrize("kind", ["dora", pytest.param("beside-experts", marks=pytest.mark.wider)])
def test_the_tokenizer_is_the_checkpoints_or_else_the_bases_and_a_common_model_needs_no_torch(tmp_path, kind):
    adapted(tmp_path, kind)
    transformers.ByT5Tokenizer(extra_ids=1).save_pretrained(tmp_path / "base")
    code = "import sys, accel_ckpt; sys.modules['torch'] = None; accel_ckpt.convert(*sys.argv[1:], merge_lora=True)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "adapter", tmp_path / "first"], check=True, timeout=60)
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", tmp_path / "second", merge_lora=True)
    for output, origin in (("first", "base"), ("second", "adapter")):
        saved, written = files.tree(tmp_path / origin), files.tree(tmp_path / output)
        assert {n: saved[n] for n in saved if "token" in n} == {n: written[n] for n in written if "token" in n} != {}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "ADALORA"}, "only LoRA"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({"of_a_later_release": {}}, "sets of_a_later_release"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"r": 4}, "not of rank 4"),
        ({"rank_pattern": {"(": 1}}, "adapter_config.json"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["norm"]}, "lacks model.norm.weight"),
        ({"task_type": "SEQ_CLS"}, "score.weight"),
        ({"base_model_name_or_path": None}, "Give --base"),
        ({"base_model_name_or_path": "/no/such/base"}, "is not a folder"),
    ],
)
def test_a_config_that_cannot_be_merged_rightly_is_refused(tmp_path, changes, cause):
    adapted(tmp_path)
    edit_config(tmp_path / "adapter/adapter_config.json", **changes)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("extra", ["model.layers.0.self_attn.q_proj.lora_E", "model.layers.9.mlp.lora_A.weight", "x"])
def test_a_tensor_that_would_be_left_unused_is_refused(tmp_path, extra):
    adapted(tmp_path)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{extra}": torch.ones(8, 1)}, file)
    assert extra.removesuffix(".lora_A.weight") in refusal(tmp_path)


def test_wrong_bases_and_destinations_are_refused(tmp_path):
    adapted(tmp_path)
    tiny(GPT2).save_pretrained(tmp_path / "other")
    assert "which the base lacks" in refusal(tmp_path, base=tmp_path / "other")
    assert "holds no model's weights" in refusal(tmp_path, base=tmp_path / "adapter")
    assert "No adapter_config.json" in refusal(tmp_path, "base")
    for destination, cause in (("base", "would replace"), ("adapter", "holds an adapter")):
        with pytest.raises(CheckpointError, match=cause):
            convert(tmp_path / "adapter", tmp_path / destination, merge_lora=True, force=True)
    with pytest.raises(ValueError, match="Add --merge-lora"):
        convert(tmp_path / "adapter", tmp_path / "out", base=tmp_path / "base")
    edit_config(tmp_path / "base/config.json", quantization_config={"quant_method": "gptq"})
    assert "is quantized" in refusal(tmp_path)


def test_tied_weights_that_cannot_be_untied_are_refused(tmp_path):
    adapted(tmp_path, "seq2seq", target_modules=["lm_head"])
    assert "cannot untie" in refusal(tmp_path)


def test_a_start_that_changed_the_base_merges_from_a_checkpoint_that_holds_it(tmp_path):
    model = adapted(tmp_path, init_lora_weights="pissa")
    saved = stock_checkpoint(tmp_path / "saved", model)
    convert(saved, tmp_path / "ours", merge_lora=True, config=tmp_path / "adapter")
    assert_same_outputs(tmp_path / "ours", model)
    assert "is not the base" in refusal(tmp_path, "saved", config=tmp_path / "adapter", base=tmp_path / "base")
    files.flip_bit(saved / "pytorch_model.bin")
    assert "fails its checksum" in refusal(tmp_path, "saved", config=tmp_path / "adapter")


def test_an_adapter_that_trained_on_a_quantized_base_needs_the_unquantized_one(tmp_path):
    model = adapted(tmp_path)
    state = {n: t.to(torch.int8) if "_proj" in n and "lora" not in n else t for n, t in model.state_dict().items()}
    shutil.copytree(tmp_path / "adapter", saved := tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(state, saved / "pytorch_model.bin")
    assert "is quantized" in refusal(tmp_path, "saved")
    edit_config(shutil.copyfile(tmp_path / "base/config.json", saved / "config.json"), quantization_config={"bits": 8})
    assert "trained on a quantized base" in refusal(tmp_path, "saved")
    convert(saved, tmp_path / "ours", merge_lora=True, base=tmp_path / "base")
    assert_same_outputs(tmp_path / "ours", model)


def test_of_several_adapters_the_default_is_merged(tmp_path):
    model = adapted(tmp_path, "copies")
    model.add_adapter("ref", config_of("LORA", init_lora_weights=False, modules_to_save=["norm"]))
    model.eval().save_pretrained(tmp_path / "adapter")
    saved = stock_checkpoint(tmp_path / "saved", torch.nn.ModuleDict({"policy": model, "v": torch.nn.Linear(2, 1)}))
    notes = " ".join(convert(saved, tmp_path / "ours", merge_lora=True, config=tmp_path / "adapter").notes)
    assert "and not ref" in notes and "v.weight, v.bias lie outside" in notes
    assert_same_outputs(tmp_path / "ours", model)
    convert(tmp_path / "adapter/ref", tmp_path / "ref", merge_lora=True)
    model.set_adapter("ref")
    assert_same_outputs(tmp_path / "ref", model.eval())


def test_nan_in_the_adapter_is_noted(tmp_path):
    model = adapted(tmp_path)
    next(parameter for parameter in model.parameters() if parameter.requires_grad).data[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "adapter")
    notes = convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True).notes
    assert "NaN or Inf in model.layers.0.self_attn.q_proj.weight" in notes[-1]


def trainable(folder, resized=False):
    torch.manual_seed(1)
    config = config_of("LORA", init_lora_weights=False, modules_to_save=["norm"], use_dora=not resized)
    return peft.get_peft_model(load_base(folder, LLAMA, resized), config)


def save_with_the_manager(folder, backend):
    model = trainable(folder)
    model.get_base_model().model.layers[0].mlp.up_proj.requires_grad_(True)
    job = jobs.Job(backend, model=model)
    job.train(1)
    CheckpointManager(job.accelerator).save_state(folder / "held")
    CheckpointManager(job.accelerator, frozen="skip").save_state(folder / "skipped")
    job.accelerator.save_state(folder / "stock")
    return job.weights()


def merge_by_peft(folder, weights, resized=False):
    """In float32, and rounded once."""
    model = trainable(folder, resized)
    model.load_state_dict(weights)
    model.merge_and_unload().to(next(iter(weights.values())).dtype).save_pretrained(folder / "theirs")
    return {name: tensor.clone() for name, tensor in tensors_in(folder / "theirs").items()}  # They may map the file.


def assert_merged(folder, source, expected, **options):
    done = convert(folder / source, folder / "ours", merge_lora=True, force=True, **options)
    written = {name: tensor.to(expected[name].dtype) for name, tensor in tensors_in(folder / "ours").items()}
    is_rounded = next(iter(expected.values())).dtype == torch.bfloat16
    torch.testing.assert_close(written, expected, atol=1e-6, rtol=2**-7 if is_rounded else 1e-6)
    return " ".join(done.notes)


def save_base(folder):
    """With values that bfloat16 holds, so that it is the same base in a job of either type."""
    torch.manual_seed(0)
    jobs.tiny_transformer("llama").bfloat16().float().save_pretrained(folder / "base")


def save_other_base(folder):
    other = transformers.LlamaForCausalLM.from_pretrained(folder / "base")
    other.model.layers[1].mlp.down_proj.weight.data[3, 3] += 0.01
    other.save_pretrained(folder / "other")
    return folder / "other"


@pytest.mark.parametrize(
    "backend", ["zero3", pytest.param("ddp", marks=pytest.mark.wider), pytest.param("fsdp", marks=pytest.mark.wider)]
)
def test_our_checkpoints_and_stock_ones_merge_and_the_base_is_proved(tmp_path, backend):
    save_base(tmp_path)
    expected = merge_by_peft(tmp_path, run_ranks(save_with_the_manager, 2, tmp_path, backend)[0])
    other = save_other_base(tmp_path)
    assert "that the checkpoint holds" in assert_merged(tmp_path, "held", expected)
    assert_merged(tmp_path, "stock", expected, config=tmp_path / "held/unsharded/model")
    assert "no fingerprint" in assert_merged(tmp_path, "held/unsharded/model/adapter_config.json", expected)
    for source in ("held", "skipped"):
        assert "tensors were checked" in assert_merged(tmp_path, source, expected, base=tmp_path / "base")
        assert "differs in model.layers.1.mlp.down_proj.weight." in refusal(tmp_path, source, base=other)
    assert "tensors were checked" in assert_merged(tmp_path, "skipped", expected)


def save_three(folder, frozen):
    job = jobs.Job("zero3", model=trainable(folder))
    manager, states = CheckpointManager(job.accelerator, frozen=frozen), []
    for step in (1, 2, 3):
        job.train(1)
        manager.save_state(folder / f"run/step-{step}")
        states.append(job.weights())
    return states


@pytest.mark.parametrize("frozen", ["save", pytest.param("skip", marks=pytest.mark.wider)])
def test_checkpoints_that_were_cut_down_merge_alone_and_as_a_mean(tmp_path, frozen):
    save_base(tmp_path)
    merged = [merge_by_peft(tmp_path, state) for state in run_ranks(save_three, 1, tmp_path, frozen)[0]]
    assert prune(tmp_path / "run", keep_resumable=1, yes=True) and not (tmp_path / "run/step-1/pytorch_model").exists()
    assert_merged(tmp_path, "run@1", merged[0])
    convert(tmp_path / "run", tmp_path / "mean", merge_lora=True, average=3, dtype="float32")
    expected = {name: torch.stack([model[name].float() for model in merged]).mean(0) for name in merged[0]}
    torch.testing.assert_close(tensors_in(tmp_path / "mean"), expected, atol=2e-3, rtol=2**-7)
    convert(tmp_path / "run", tmp_path / "adapters", average=3)
    assert (tmp_path / "adapters/adapter_model.safetensors").exists()


def train_with_trainer(folder, backend, is_ours, resized):
    arguments = new_arguments(backend, folder / "run", max_steps=1, save_steps=1)
    model, rows = trainable(folder, resized), [{"input_ids": data.sample(0), "labels": data.sample(0)}] * 4
    callbacks = [CheckpointCallback()] if is_ours else []
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train()
    assert trainer.args.world_size == int(os.environ["WORLD_SIZE"])
    return jobs.full_weights(model)


@pytest.mark.parametrize(
    ("backend", "is_ours"),
    [
        pytest.param("single", False, marks=pytest.mark.wider),
        ("single", True),
        pytest.param("zero2", False, marks=pytest.mark.wider),
        pytest.param("zero2", True, marks=pytest.mark.wider),
        pytest.param("zero3", False, marks=pytest.mark.needs("peft", "0.22", "its own save fails under ZeRO-3")),
        pytest.param("zero3", True, marks=pytest.mark.wider),
        pytest.param("fsdp", False, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("fsdp", True, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_a_trainers_checkpoints_merge_with_their_resized_embeddings(tmp_path, backend, is_ours):
    save_base(tmp_path)
    resized = is_ours or backend in ("single", "zero2")  # Elsewhere, stock does not save frozen embeddings.
    weights = run_ranks(train_with_trainer, 1 + (backend != "single"), tmp_path, backend, is_ours, resized)[0]
    expected = merge_by_peft(tmp_path, weights, resized)
    if lacks_config := backend == "fsdp" and not is_ours:
        assert "No adapter_config.json" in refusal(tmp_path, "run")
        trainable(tmp_path).peft_config["default"].save_pretrained(tmp_path / "config")
    assert_merged(tmp_path, "run", expected, config=tmp_path / "config" if lacks_config else None)
    assert json.loads((tmp_path / "ours/config.json").read_text())["vocab_size"] == len(expected["lm_head.weight"])
    if is_ours:
        assert "is not the base" in refusal(tmp_path, "run", base=save_other_base(tmp_path))


def test_tokens_whose_embeddings_may_be_lost_are_refused_with_two_ways_on(tmp_path):
    model = adapted(tmp_path)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    tokenizer.add_tokens(["<new>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "adapter")
    assert f"a token {VOCABULARY}, but the model has only {VOCABULARY} embeddings" in refusal(tmp_path)

    resized = load_base(tmp_path, LLAMA, resized=True)
    resized.save_pretrained(tmp_path / "resized")
    convert(tmp_path / "adapter", tmp_path / "ours", merge_lora=True, base=tmp_path / "resized")
    assert_same_outputs(tmp_path / "ours", peft.PeftModel.from_pretrained(resized, tmp_path / "adapter").eval())
    convert(tmp_path / "adapter", tmp_path / "unused", merge_lora=True, config=tmp_path / "base")
    assert_same_outputs(tmp_path / "unused", model)


def merge_distilgpt2(folder):
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = False
    try:
        base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        return str(error)
    config = config_of("LORA", target_modules="all-linear", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder / "adapter")
    convert(folder / "adapter", folder / "ours", merge_lora=True)
    tokens = transformers.AutoTokenizer.from_pretrained(folder / "ours")("The disk is full", return_tensors="pt")
    assert tokens.input_ids.tolist() == [[464, 11898, 318, 1336]]
    with torch.no_grad():
        merged, logits = transformers.AutoModelForCausalLM.from_pretrained(folder / "ours"), model(**tokens).logits
        torch.testing.assert_close(merged(**tokens).logits, logits, atol=2e-3, rtol=0)
        with model.disable_adapter():
            assert (model(**tokens).logits - logits).abs().max() > 1
    return None


@pytest.mark.wider
def test_a_real_model_is_fetched_by_its_name_and_gives_the_adapter_models_logits(tmp_path):
    if failure := run_ranks(merge_distilgpt2, 1, tmp_path, deadline=300)[0]:
        pytest.skip(f"distilgpt2 could not be fetched: {failure[:200]}")
