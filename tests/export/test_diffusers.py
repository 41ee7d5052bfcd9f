"""diffusers' models, adapters and hooks. What we write is loaded by diffusers' own pipelines."""

import re
import shutil
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.errors import DamageError, UnsupportedError, UsageError
from tests.support.jobs import Job, assert_same_tensors, full_weights, new_accelerator
from tests.support.ranks import logged, run_ranks
from tests.test_examples import run_example
from tests.zoo.trial import OUTSIDE

pytest.importorskip("diffusers")

LORA = "pytorch_lora_weights.safetensors"
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def new_base(kind, seed=0):
    import diffusers
    import transformers

    torch.manual_seed(seed)
    if kind == "unet":
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
        return diffusers.UNet2DConditionModel(8, block_out_channels=[32], cross_attention_dim=16, **blocks)
    if kind == "cogvideox":
        sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 2, "text_embed_dim": 8, "num_layers": 1}
        sizes |= {"sample_width": 8, "sample_height": 8, "sample_frames": 9, "max_text_seq_length": 8}
        return diffusers.CogVideoXTransformer3DModel(2, 8, **sizes)
    if kind == "flux":
        sizes = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8}
        sizes |= {"num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
        return diffusers.FluxTransformer2DModel(axes_dims_rope=(2, 2, 4), **sizes)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=9, bos_token_id=0, eos_token_id=2, **sizes)
    )


def adapted(kind, **settings):
    """Alpha is not the rank, and no adapter starts at zero, so that a file which loses either shows in the outputs."""
    model = new_base(kind).requires_grad_(False)
    targets = ["q_proj", "v_proj"] if kind == "clip" else ATTENTION
    model.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False, **settings))
    return model


@torch.no_grad()
def output_of(kind, model):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    time = torch.tensor([1])
    if kind == "unet":
        return model.eval()(draw(1, 4, 8, 8), time, draw(1, 3, 16))[0]
    if kind == "cogvideox":
        return model.eval()(draw(1, 3, 4, 8, 8), draw(1, 8, 8), time)[0]
    if kind == "flux":
        return model.eval()(draw(1, 4, 4), draw(1, 3, 8), draw(1, 8), time, draw(4, 3), draw(3, 3))[0]
    return model.eval()(torch.tensor([[0, 5, 2]]))[0]


def pipeline_with(kind, *folders):
    """A pipeline of fresh bases, after `load_lora_weights` of each folder."""
    import diffusers

    absent = dict.fromkeys(["vae", "tokenizer", "scheduler"])
    if kind == "unet":
        absent |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline(unet=new_base(kind), text_encoder=new_base("clip"), **absent)
    elif kind == "flux":
        absent |= dict.fromkeys(["text_encoder_2", "tokenizer_2"])
        pipeline = diffusers.FluxPipeline(transformer=new_base(kind), text_encoder=new_base("clip"), **absent)
    else:
        pipeline = diffusers.CogVideoXPipeline(transformer=new_base(kind), text_encoder=None, **absent)
    for folder in folders:
        pipeline.load_lora_weights(str(folder), weight_name=LORA)
    return pipeline


def output_with(kind, folder):
    return output_of(kind, getattr(pipeline_with(kind, folder), "unet" if kind == "unet" else "transformer"))


def prepared(accelerator, model):
    """After a step of the optimizer on a loss that needs no forward pass."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    held, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, lr=0.1))
    if accelerator.distributed_type != "DEEPSPEED":
        sum(parameter.square().sum() for parameter in trained).backward()
        optimizer.step()
    return held


def accelerators(backend, config=None):
    """One for each job of a process. Only the first may be given DeepSpeed's settings."""
    yield new_accelerator(backend, config)
    while True:
        yield Accelerator(cpu=backend == "ddp")


def are_close(first, second):
    """Weights that are mapped from a file lie at other alignments, which changes the last bits of a product."""
    return torch.allclose(first, second, rtol=0, atol=1e-5)


def header_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def save_under_zero3(folder, kinds):
    outputs = {}
    for kind, accelerator in zip(kinds, accelerators("zero3", {"bf16": False}), strict=False):
        model = adapted(kind)
        outputs[kind] = output_of(kind, model)
        prepared(accelerator, model)
        assert not any(parameter.numel() for parameter in model.parameters())
        CheckpointManager(accelerator, frozen="skip").save_state(folder / kind)
    return outputs, [line for line in logged if "WARNING" in line]


def test_pipelines_load_the_copy_and_the_conversion_of_a_zero3_lora_without_its_base(tmp_path):
    outputs, warnings = run_ranks(save_under_zero3, 2, tmp_path, ["unet", "cogvideox", "flux"])[0]
    assert warnings == []
    for kind, live in outputs.items():
        copy, converted = tmp_path / kind / "unsharded/model", tmp_path / f"{kind}-converted"
        accel_ckpt.convert(tmp_path / kind, converted)
        assert [file.name for file in copy.iterdir()] == [LORA]
        assert (converted / LORA).read_bytes() == (copy / LORA).read_bytes()
        assert are_close(output_with(kind, copy), live)
        assert not are_close(output_of(kind, new_base(kind)), live)
        assert accel_ckpt.diff(tmp_path / kind, converted).equal


def save_each(folder):
    def save(name, **models):
        accelerator = new_accelerator("ddp")
        held = {key: prepared(accelerator, model) for key, model in models.items()}
        CheckpointManager(accelerator, models=held).save_state(folder / name)

    unet, clip = adapted("unet", use_dora=True, rank_pattern={"to_k": 3}), adapted("clip")
    save("apart", unet=unet, text_encoder=clip)
    outputs = {"apart": (output_of("unet", unet), output_of("clip", clip))}
    names = sorted(f"unet.{name}" for name in get_peft_model_state_dict(unet))
    both = torch.nn.ModuleDict({"unet": adapted("unet"), "text_encoder": adapted("clip")})
    save("together", model=both)
    outputs["together"] = output_of("unet", both.unet), output_of("clip", both.text_encoder)
    more = adapted("cogvideox", modules_to_save=["proj_out"])
    more.norm_final.requires_grad_(True)
    save("more", model=more)
    outputs["more"] = output_of("cogvideox", more)
    two = adapted("flux")
    two.add_adapter(LoraConfig(r=3, lora_alpha=1, target_modules=["to_v"], init_lora_weights=False), "style")
    save("two", model=two)
    outputs["style"] = output_of("flux", two)
    two.set_adapter("default")
    save("full", model=(full := new_base("unet")))
    return outputs | {"default": output_of("flux", two), "names": names, "full": output_of("unet", full)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run_ranks(save_each, 1, folder)[0]


def copy_and_conversion(checkpoint, target, model="model"):
    accel_ckpt.convert(checkpoint, target / model, model=model)
    return checkpoint / "unsharded" / model, target / model


def test_a_text_encoder_beside_the_denoiser(saved, tmp_path):
    folder, outputs = saved
    pipeline = pipeline_with("unet", folder / "apart/unsharded/unet")
    pipeline.text_encoder.load_adapter(str(folder / "apart/unsharded/text_encoder"))
    assert sorted(load_file(folder / "apart/unsharded/unet" / LORA)) == outputs["names"]
    loaded = [("apart", pipeline)]
    loaded += [("together", pipeline_with("unet", f)) for f in copy_and_conversion(folder / "together", tmp_path)]
    for name, pipeline in loaded:
        assert are_close(output_of("unet", pipeline.unet), outputs[name][0])
        assert are_close(output_of("clip", pipeline.text_encoder), outputs[name][1])
    assert accel_ckpt.diff(tmp_path / "model", folder / "together").equal


def test_what_trained_outside_the_adapter_lies_beside_it(saved, tmp_path):
    for folder in copy_and_conversion(saved[0] / "more", tmp_path):
        model = pipeline_with("cogvideox", folder).transformer
        assert not model.load_state_dict(load_file(folder / OUTSIDE), strict=False).unexpected_keys
        assert are_close(output_of("cogvideox", model), saved[1]["more"])


def test_each_adapter_has_its_own_file(saved, tmp_path):
    for folder in copy_and_conversion(saved[0] / "two", tmp_path):
        assert are_close(output_with("flux", folder), saved[1]["default"])
        assert are_close(output_with("flux", folder / "style"), saved[1]["style"])


def test_a_model_without_an_adapter_is_a_folder_for_from_pretrained(saved, tmp_path):
    from diffusers import UNet2DConditionModel

    for folder in copy_and_conversion(saved[0] / "full", tmp_path):
        assert are_close(output_of("unet", UNet2DConditionModel.from_pretrained(folder)), saved[1]["full"])


def test_weights_that_do_not_record_alpha_get_a_note_or_the_given_settings(tmp_path):
    model = adapted("unet")
    model.save_pretrained(tmp_path / "unet")
    assert "lora_alpha to be the rank" in str(accel_ckpt.convert(tmp_path / "unet", tmp_path / "guessed").notes)
    model.peft_config["default"].save_pretrained(tmp_path / "unet")
    accel_ckpt.convert(tmp_path / "unet", tmp_path / "known")
    assert are_close(output_with("unet", tmp_path / "known"), output_of("unet", model))


def job_with_hooks(accelerator, has_lora):
    """The hooks do what those of diffusers' training scripts do."""
    from diffusers import StableDiffusionPipeline, UNet2DConditionModel
    from peft import set_peft_model_state_dict

    unet = adapted("unet") if has_lora else new_base("unet")

    def save_model_hook(models, weights, output_dir):
        for model in models if accelerator.is_main_process else ():
            if has_lora:
                settings = {"unet_lora_adapter_metadata": unet.peft_config["default"].to_dict()}
                StableDiffusionPipeline.save_lora_weights(output_dir, get_peft_model_state_dict(model), **settings)
            else:
                new_base("unet", 7).save_pretrained(f"{output_dir}/unet_ema", max_shard_size="200KB")
                model.save_pretrained(f"{output_dir}/unet")
            weights.pop()

    def load_model_hook(models, input_dir):
        while models:
            if has_lora:
                layers = {name.removeprefix("unet."): t for name, t in load_file(f"{input_dir}/{LORA}").items()}
                set_peft_model_state_dict(models.pop(), layers)
            else:
                models.pop().load_state_dict(UNet2DConditionModel.from_pretrained(f"{input_dir}/unet").state_dict())

    accelerator.register_save_state_pre_hook(save_model_hook)
    accelerator.register_load_state_pre_hook(load_model_hook)
    prepared(accelerator, unet)
    return unet


def save_and_load_with_hooks(backend, folder):
    results = {}
    for name, accelerator in zip(("full", "lora"), accelerators(backend), strict=False):
        unet = job_with_hooks(accelerator, has_lora=name == "lora")
        results[name] = full_weights(unet)
        manager, folders = CheckpointManager(accelerator), [folder / backend / name]
        manager.save_state(folders[0])
        if backend == "ddp":
            folders.append(accelerator.save_state(str(folder / "stock" / name)))
            results["output"] = output_of("unet", unet)
        for checkpoint in folders:
            for parameter in (parameter for parameter in unet.parameters() if parameter.requires_grad):
                getattr(parameter, "ds_tensor", parameter).data.zero_()
            manager.load_state(checkpoint)
            assert_same_tensors(full_weights(unet), results[name])
    return results | {"warnings": "\n".join(line for line in logged if "WARNING" in line)}


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooked")
    worlds = {"ddp": 1, "zero2": 2, "zero3": 2}
    results = {name: run_ranks(save_and_load_with_hooks, world, name, folder)[0] for name, world in worlds.items()}
    for name in ("zero2", "zero3"):  # What is left is a stock checkpoint.
        ours = shutil.ignore_patterns("accel_ckpt*", "model_info", "run_state", "unsharded")
        shutil.copytree(folder / name, folder / f"stock-{name}", ignore=ours)
    return folder, results | {"stock": results["ddp"], "stock-zero2": results["zero2"]}


@pytest.mark.parametrize("writer", ["ddp", "stock", "zero2", "stock-zero2"])
def test_folders_that_hooks_wrote_are_models(hooked, writer, tmp_path):
    from diffusers import UNet2DConditionModel

    checkpoint, live = hooked[0] / writer / "full", hooked[1][writer]["full"]
    listed = [model.name for model in accel_ckpt.inspect(checkpoint).models if model.format != "not saved"]
    assert listed == ["model"] * ("zero" in writer) + ["unet", "unet_ema"]
    for name, expected in (("unet", live), ("unet_ema", new_base("unet", 7).state_dict())):
        accel_ckpt.convert(checkpoint, tmp_path / name, model=name)
        dtype = next(iter(expected.values())).dtype
        assert_same_tensors(UNet2DConditionModel.from_pretrained(tmp_path / name, dtype=dtype).state_dict(), expected)
        assert accel_ckpt.diff(checkpoint, tmp_path / name, model=name).equal
    assert not accel_ckpt.diff(checkpoint, tmp_path / "unet", model="unet_ema").equal
    if "zero" in writer:
        assert accel_ckpt.convert(checkpoint, tmp_path / "unnamed").source.endswith("pytorch_model")
        assert accel_ckpt.diff(checkpoint, tmp_path / "unnamed").equal
    else:
        with pytest.raises(UsageError, match="--model: unet, unet_ema"):
            accel_ckpt.convert(checkpoint, tmp_path / "unnamed")


@pytest.mark.parametrize("writer", ["ddp", "stock", "zero2", "stock-zero2"])
def test_a_change_or_damage_in_a_hooks_folder_shows(hooked, writer, tmp_path):
    checkpoint, copy = hooked[0] / writer / "full", shutil.copytree(hooked[0] / writer / "full", tmp_path / "copy")
    assert accel_ckpt.diff(checkpoint, copy).equal
    file = min((copy / "unet_ema").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\x80\x7e")
    if "stock" in writer:
        (difference,) = accel_ckpt.diff(checkpoint, copy).differences
        assert difference.name.startswith("unet_ema: ")
        file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(DamageError, match=file.name):
        accel_ckpt.convert(copy, tmp_path / "out", model="unet_ema")
    assert [problem.file for problem in accel_ckpt.verify(copy).problems] == [str(file)]


@pytest.mark.parametrize("writer", ["ddp", "stock"])
def test_a_hooks_lora_file_is_converted_with_its_settings(hooked, writer, tmp_path):
    checkpoint = hooked[0] / writer / "lora"
    assert accel_ckpt.inspect(checkpoint).models[0].name == "lora"
    accel_ckpt.convert(checkpoint, tmp_path)
    assert header_of(tmp_path / LORA) == header_of(checkpoint / LORA)
    assert are_close(output_with("unet", tmp_path), hooked[1][writer]["output"])


def test_what_a_hook_gets_wrong_under_deepspeed_is_said(hooked, tmp_path):
    folder, results = hooked
    assert re.fullmatch(
        rf".*`save_model_hook` wrote {LORA} with names like unet\.module\..*unwrap_model on each\.",
        results["zero2"]["warnings"],
    )
    assert re.search(r"`save_model_hook` wrote .* unet/diffusion.* without gathering", results["zero3"]["warnings"])
    accel_ckpt.convert(folder / "zero2/lora", tmp_path / "repaired", model="lora")
    assert accel_ckpt.diff(tmp_path / "repaired", folder / "zero2/lora/unsharded/model").equal
    assert "unet_ema" not in results["zero3"]["warnings"]
    for checkpoint in (folder / "zero3/full", folder / "stock-zero3/full"):
        assert "without gathering" in str(accel_ckpt.inspect(checkpoint).notes)
        assert "'unet' was not compared" in str(accel_ckpt.diff(checkpoint, checkpoint).notes)
        with pytest.raises(UnsupportedError, match="without gathering"):
            accel_ckpt.convert(checkpoint, tmp_path, model="unet")


def hooks_written_for_ddp(folder):
    job, messages, seen = Job("zero2"), [], []
    accelerator, manager = job.accelerator, CheckpointManager(job.accelerator)

    def as_with_stock(models, weights, output_dir):
        seen.append((models[0] is job.model, len(weights)))
        if job.rank == 0:
            torch.save(weights.pop(), f"{output_dir}/popped.pt")

    def checks_the_class(models, weights, output_dir):
        if job.rank == 0 and not isinstance(models[0], type(job.module)):
            raise ValueError("unexpected save model")

    def indexes(models, input_dir):
        if job.rank == 1:
            models[0].eval()

    accelerator.register_save_state_pre_hook(as_with_stock)
    accelerator.register_load_state_pre_hook(lambda models, _: seen.append((len(models), models.pop() is job.module)))
    manager.load_state(manager.save_state(folder / "good"))
    assert_same_tensors(torch.load(folder / "good/popped.pt"), job.weights())
    accelerator.register_save_state_pre_hook(checks_the_class)
    accelerator.register_save_state_pre_hook(lambda *_: accelerator.wait_for_everyone())
    accelerator.register_load_state_pre_hook(partial(indexes))
    for call in (partial(manager.save_state, folder / "bad"), partial(manager.load_state, folder / "good")):
        with pytest.raises(CheckpointError) as caught:
            call()
        messages.append(str(caught.value))
    return seen[:2], messages


def test_hooks_written_for_ddp_pop_or_fail_on_all_ranks_with_advice(tmp_path):
    for seen, (saving, loading) in run_ranks(hooks_written_for_ddp, 2, tmp_path):
        assert seen == [(True, 0), (0, True)]
        assert saving.startswith("Rank 0: Your save hook `checks_the_class` raised ValueError: unexpected save model.")
        assert "Under DeepSpeed, `weights` is empty, and `models` holds engines" in saving
        assert re.search("Your load hook `indexes` raised IndexError.*Under DeepSpeed, `models` is empty", loading)
    assert not (tmp_path / "bad/accel_ckpt.json").exists()


def hooks_beside_a_model_that_is_not_prepared(folder):
    job, extra = Job("single"), torch.nn.Linear(2, 2)
    job.accelerator.register_save_state_pre_hook(lambda _, weights, at: torch.save(weights.pop(), f"{at}/own.pt"))
    job.accelerator.register_load_state_pre_hook(
        lambda held, at: held.pop().load_state_dict(torch.load(f"{at}/own.pt"))
    )
    manager, saved = CheckpointManager(job.accelerator, models={"extra": extra}), (job.weights(), full_weights(extra))
    manager.save_state(folder)
    job.train(1)
    extra.reset_parameters()
    manager.load_state(folder)
    assert_same_tensors(torch.load(folder / "own.pt"), saved[0])
    assert_same_tensors(job.weights(), saved[0])
    assert_same_tensors(full_weights(extra), saved[1])


def test_hooks_pop_their_own_model_and_not_one_that_only_the_manager_knows(tmp_path):
    run_ranks(hooks_beside_a_model_that_is_not_prepared, 1, tmp_path)


@pytest.mark.wider
def test_the_example_resumes_exactly(tmp_path):
    def losses(output):
        printed = run_ranks(run_example, 2, "diffusers_lora.py", "zero2.json", "--output", output)[0][0]
        return re.findall(r"loss \S+ on 2 ranks", printed)

    unbroken = losses(tmp_path / "unbroken")
    shutil.copytree(tmp_path / "unbroken/checkpoint-10", tmp_path / "resumed/checkpoint-10")
    assert len(unbroken) == 12
    assert losses(tmp_path / "resumed") == unbroken[10:]
    first, second = (tmp_path / run / "checkpoint-12" for run in ("unbroken", "resumed"))
    assert [model.name for model in accel_ckpt.inspect(first).models] == ["unet", "unet_ema"]
    assert accel_ckpt.diff(first, second).equal
    outputs = [output_with("unet", second / name) for name in ("unsharded/unet", "unet_ema")]
    assert not are_close(*outputs)
    assert not any(are_close(output, output_of("unet", new_base("unet"))) for output in outputs)
