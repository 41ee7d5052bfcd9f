"""An export has all that belongs to the model and nothing else, and its own library loads it."""

import json
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from accel_ckpt import CheckpointCallback, CheckpointManager, convert, copy, prune, recover
from accel_ckpt.checkpoint.companions import companions_in
from accel_ckpt.checkpoint.configs import config_source
from accel_ckpt.errors import DamageError, UsageError
from accel_ckpt.location import LocalPath
from tests.export.test_merge import adapted, assert_same_outputs, edit_config
from tests.support import data, files, jobs
from tests.support.arguments import new_arguments
from tests.support.marks import needs_fsdp2_full_state
from tests.support.ranks import run_ranks
from tests.support.servers import hub_server
from tests.zoo.architectures import tiny

TOKENS = torch.arange(1, 9)[None]
TAKEN = """LICENSE README.md labels.txt rotary.py kernels/__init__.py kernels/deep/fused.cu odd_name.vocab
modeling_tiny.py additional_chat_templates/tool_use.jinja qformer_tokenizer/tokenizer_config.json
checkpoint_tools.py""".split()
UNKNOWN = "secrets.yaml hf_token.txt sample.jsonl train.py wandb_config.json cloud/config.json data/a.csv".split()
TEXTS = {
    "modeling_tiny.py": "from . import (\n    rotary,\n)\nfrom .kernels.deep import fused\nnet.train()  # See data.\n",
    "kernels/__init__.py": "from ..checkpoint_tools import wrap\n",
    "rotary.py": "LABELS = here / 'labels.txt'\n",
    "train.py": "import modeling_tiny\nlogin('secrets.yaml', 'hf_token.txt')\nload('data/a.csv', 'sample.jsonl')\n",
}
PRIVATE = """training_args.bin training_args.json .env .git/config .cache/huggingface/x.lock __pycache__/a.pyc
kernels/.secret server.pem runs/x/events.out.tfevents.1 wandb/config.yaml train.log accel_ckpt.scores.json
zero_to_fp32.py""".split()
FURTHER = "ema.safetensors model.gguf state.pkl onnx/model.onnx onnx/config.json best/pytorch_model.bin".split()


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(TEXTS.get(name, name) * (1000 if name in FURTHER else 1))  # As large as the model.


def beside_weights(folder):
    return files.tree(folder).keys() - {"model.safetensors", "config.json", "generation_config.json"}


def new_tokenizer():
    words = ["[PAD]", "[UNK]", *(f"w{number}" for number in range(jobs.VOCABULARY - 2))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")


@pytest.fixture
def model(tmp_path):
    jobs.new_model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_all_is_taken_but_state_other_weights_and_private_files(tmp_path, model):
    fill(model, [*TAKEN, *PRIVATE, *FURTHER])
    notes = " ".join(convert(model, tmp_path / "out").notes)
    assert beside_weights(tmp_path / "out") == set(TAKEN)
    assert all((tmp_path / "out" / name).read_text() == TEXTS.get(name, name) for name in TAKEN)
    assert all(name.partition("/")[0] in notes for name in FURTHER)


def test_what_nothing_ties_to_the_model_is_named_and_stays_behind(tmp_path, model):
    fill(model, [*TAKEN, *UNKNOWN])
    jobs.new_model("llama").save_pretrained(tmp_path / "other")
    for out, source, options in (("out", model, {}), ("with-config", tmp_path / "other", {"config": model})):
        notes = " ".join(convert(source, tmp_path / out, **options).notes)
        assert beside_weights(tmp_path / out) == set(TAKEN)
        assert all(name in notes for name in UNKNOWN)


def test_every_file_name_of_transformers_tokenizers_is_known(tmp_path):
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", "".join(file.read_text() for file in sources), re.DOTALL)
    names = set(re.findall(r':\s*"([^"]+)"', "".join(tables)))
    fill(tmp_path, names)
    assert len(names) > 20 and companions_in(LocalPath(tmp_path)).files.keys() == names


PARTS = """value_head.safetensors tokenizer.pkl voices/a.npy codec/model.safetensors
vision-lora/adapter_model.safetensors vision-lora/adapter_config.json""".split()


def add_parts(folder):
    fill(folder, [*PARTS, "model.fp16-00002-of-00002.safetensors", "small.onnx", "args.pt", "best/model.safetensors"])
    (folder / "vision-lora/adapter_config.json").write_text("{}")
    (folder / "codec/model.safetensors").write_bytes(bytes(1 << 20))
    (folder / "codec/config.json").write_text('{"model_type": "encodec"}')
    shutil.copy(folder / "config.json", folder / "best")
    return {*PARTS, "codec/config.json"}


def test_further_weights_that_cannot_be_the_model_again_are_its_parts(tmp_path, model):
    parts = add_parts(model)
    convert(model, tmp_path / "out")
    assert beside_weights(tmp_path / "out") == parts
    jobs.new_model("llama").save_pretrained(tmp_path / "other")
    convert(tmp_path / "other", tmp_path / "with-config", config=model)
    assert not beside_weights(tmp_path / "with-config")


def test_a_merge_has_the_bases_parts_but_for_one_that_was_trained(tmp_path):
    adapted(tmp_path, "plain")
    parts = add_parts(tmp_path / "base")
    (tmp_path / "adapter/value_head.safetensors").write_bytes(bytes(1 << 20))
    assert "value_head" in " ".join(convert(tmp_path / "adapter", tmp_path / "out", merge_lora=True).notes)
    assert beside_weights(tmp_path / "out") == parts - {"value_head.safetensors"}


def test_a_config_from_the_hub_brings_the_files_that_transformers_loads_by_name(tmp_path, model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    needed = {"spk_dict.pt", "alphabet.json", "language_model/attrs.json", "language_model/5gram.bin"}
    fill(model, [*needed, "ema.pt"])
    edit_config(model / "config.json", model_type="qwen2_5_omni")
    with hub_server(model):
        assert companions_in(config_source("o/m")).files.keys() == needed | {"generation_config.json"}


def test_a_final_model_leaves_its_runs_checkpoints_and_its_own_exports_behind(model):
    fill(model, ["LICENSE", "checkpoint-5/config.json", "checkpoint-5/optimizer.pt", "exports/out/mine.txt"])
    for _ in range(2):
        convert(model / "model.safetensors", model / "exports/out", force=True)
        assert beside_weights(model / "exports/out") == {"LICENSE", "mine.txt"}


def test_a_lone_file_takes_nothing_from_around_it(tmp_path, model):
    fill(tmp_path / "downloads", ["letter.txt", "photos/a.jpg"])
    torch.save(load_file(model / "model.safetensors"), tmp_path / "downloads/best.pt")
    shutil.copy(model / "config.json", tmp_path / "downloads")
    convert(tmp_path / "downloads/best.pt", tmp_path / "out", config=tmp_path / "downloads/config.json")
    assert not beside_weights(tmp_path / "out")


def test_links_are_followed_only_within_the_folder(tmp_path, model):
    fill(tmp_path, ["home/secret.txt", "home/merges.txt", "model/a/real.txt", "model/b/.keep"])
    links = {"secret.txt": "../home/secret.txt", "vocab.txt": "../home/secret.txt", "home": "../home", "up": ".."}
    links |= {"loop": "loop", "here": ".", "a/to_b": "../b", "b/to_a": "../a", "gone": "nowhere"}
    links |= {"alias.txt": "a/real.txt", "merges.txt": "../home/merges.txt"}
    for name, target in links.items():
        (model / name).symlink_to(target)
    os.mkfifo(model / "pipe")
    (model / "modeling_tiny.py").write_text(repr(["a", "b", *links]))
    notes = " ".join(convert(model, tmp_path / "out").notes)
    assert beside_weights(tmp_path / "out") == {
        "a/real.txt",
        "alias.txt",
        "b/to_a/real.txt",
        "merges.txt",
        "modeling_tiny.py",
    }
    assert "secret.txt" in notes and not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_a_folder_that_lies_too_deep_is_named(tmp_path, model):
    fill(model, ["0/1/2/3/4/5/6/7/8/9/deep.txt"])
    assert "0/1/2/3/4/5/6/7/8" in " ".join(convert(model, tmp_path / "out").notes)


def test_a_snapshot_of_the_hub_is_all_links(tmp_path, model):
    fill(model, [*TAKEN, "figures/loss.png"])
    snapshot, blobs = tmp_path / "models--a--b/snapshots/0123", tmp_path / "models--a--b/blobs"
    blobs.mkdir(parents=True)
    for number, (name, content) in enumerate(files.tree(model).items()):
        (blobs / str(number)).write_bytes(content)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(blobs / str(number), (snapshot / name).parent))
    convert(snapshot, tmp_path / "out")
    assert files.tree(tmp_path / "out") == files.tree(model)
    (model / "figures/loss.png").unlink()
    (model / "figures/loss.png").symlink_to((snapshot / "figures/loss.png").resolve())
    convert(model, tmp_path / "of-links")
    assert files.tree(tmp_path / "of-links") == files.tree(model)


def test_the_destinations_model_card_stays(tmp_path, model):
    fill(model, ["README.md"])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("mine")
    convert(model, tmp_path / "out")
    assert (tmp_path / "out/README.md").read_text() == "mine"


@pytest.mark.parametrize("write", [convert, copy, recover])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "FINAL.PT", "model.tar.gz"])
def test_a_destination_that_is_named_like_a_file_is_refused(tmp_path, model, name, write):
    with pytest.raises(UsageError, match="named like a file"):
        write(model, tmp_path / name)
    assert not (tmp_path / name).exists()
    write(model, f"{tmp_path / name}/")
    assert (tmp_path / name / "config.json").is_file()


def test_a_folder_that_is_named_like_a_file_may_be_copied_under_such_a_name(tmp_path, model):
    copy(model.rename(tmp_path / "last.ckpt"), tmp_path / "kept.ckpt")
    assert files.tree(tmp_path / "kept.ckpt") == files.tree(tmp_path / "last.ckpt")


def as_of_transformers_4(file):
    config = json.loads(file.read_text())
    config = {key: value for key, value in config.items() if key not in ("rope_parameters", "dtype", "head_dim")}
    config |= {"rope_theta": 1e5, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.42.3"}
    file.write_text(json.dumps(config | {"use_cache": True, "of_the_author": [1]}))
    return json.loads(file.read_text())


def test_a_config_is_carried_over_as_it_was_written(tmp_path, model):
    written = as_of_transformers_4(model / "config.json")
    edit_config(model / "config.json", architectures=["FSDPLlamaForCausalLM"])
    convert(model, tmp_path / "out", dtype="bfloat16")
    assert json.loads((tmp_path / "out/config.json").read_text()) == written | {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize("kind", ["plain", "new-head"])
def test_a_merge_takes_the_bases_files_and_config(tmp_path, kind):
    adapted(tmp_path, kind)
    fill(tmp_path / "base", [*TAKEN, *PRIVATE, *FURTHER, *UNKNOWN])
    fill(tmp_path / "adapter", UNKNOWN)
    written = as_of_transformers_4(tmp_path / "base/config.json")
    convert(tmp_path / "adapter", tmp_path / "out", merge_lora=True)
    assert beside_weights(tmp_path / "out") == set(TAKEN)
    assert (tmp_path / "out/README.md").read_text() == "README.md"
    merged = json.loads((tmp_path / "out/config.json").read_text())
    changed = {key for key in merged | written if merged.get(key) != written.get(key)}
    assert changed == (set() if kind == "plain" else {"architectures", "id2label", "label2id"})


def train(folder, backend, model, steps=2, **options):
    rows = [{"input_ids": data.sample(index), "labels": data.sample(index)} for index in range(8)]
    args = new_arguments(backend, folder / "run", max_steps=steps, save_steps=1)
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, data_collator=transformers.default_data_collator, **options
    )
    assert trainer.accelerator.num_processes == int(os.environ["WORLD_SIZE"])
    trainer.add_callback(CheckpointCallback(trainer))
    trainer.train()
    return trainer


def train_adapter(folder, changes):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **changes)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
    train(folder, "single", model, processing_class=transformers.AutoTokenizer.from_pretrained(folder / "model"))
    convert(folder / "run", folder / "out", merge_lora=True)
    assert_same_outputs(folder / "out", model.eval())


@pytest.mark.parametrize("changes", [{}, {"rms_norm_eps": 0.1}])
@pytest.mark.needs("transformers", "5", "it has those spellings itself")
def test_a_merged_checkpoint_keeps_the_spellings_that_transformers_4_reads(tmp_path, model, changes):
    tokenizer = new_tokenizer()
    tokenizer.save_pretrained(model)
    of_tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["w1"]}
    (model / "tokenizer_config.json").write_text(json.dumps(of_tokenizer))
    edit_config(model / "config.json", bos_token_id=None, eos_token_id=None)
    written = as_of_transformers_4(model / "config.json")
    run_ranks(train_adapter, 1, tmp_path, changes)
    assert json.loads((tmp_path / "out/config.json").read_text()) == written | changes
    merged = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert merged.items() >= of_tokenizer.items() and not merged.get("extra_special_tokens")


CODE = {
    "scaling.py": "SCALE = 2.0\n",
    "settings.py": "import transformers\nclass TinyConfig(transformers.LlamaConfig):\n    model_type = 'tiny'\n",
    "net.py": """import transformers
from .scaling import SCALE
from .settings import TinyConfig
class TinyLM(transformers.LlamaForCausalLM):
    config_class = TinyConfig
    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids, labels=labels)
        output.logits = output.logits * SCALE
        return output
""",
}
AUTO_MAP = {"AutoConfig": "settings.TinyConfig", "AutoModelForCausalLM": "net.TinyLM"}


def load_with_code(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)


def train_with_code(folder, backend):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / f"modules-{os.getpid()}")
    tokenizer = new_tokenizer()
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    trainer = train(folder, backend, load_with_code(folder / "model"), processing_class=tokenizer)
    trainer.save_model(str(folder / "final"))
    return jobs.full_weights(trainer.model)


def check_with_code(folder, weights):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
    original = load_with_code(folder / "model")
    original.load_state_dict(weights)
    convert(folder / "run", folder / "out")
    convert(folder / "run", folder / "mean", average=2)
    prune(folder / "run", keep_resumable=1, yes=True)
    for name in ("out", "final", "run/checkpoint-2", "mean", "run/checkpoint-1"):
        loaded, tokenizer = (
            load_with_code(folder / name),
            transformers.PreTrainedTokenizerFast.from_pretrained(folder / name),
        )
        assert type(loaded).__name__ == "TinyLM" and loaded.config.auto_map == AUTO_MAP
        assert {file.name for file in (folder / name).glob("*.py")} - {
            "zero_to_fp32.py",
            "zero_to_torch.py",
        } == CODE.keys()
        assert torch.equal(loaded(TOKENS).logits, original(TOKENS).logits) == (name not in ("mean", "run/checkpoint-1"))
        tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
        assert tokenizer.apply_chat_template([{"role": "user", "content": "w1"}], tools, tokenize=False) == "with tools"
        assert tokenizer("w1 w5").input_ids == [3, 7]


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("fsdp", marks=pytest.mark.wider),
        "zero3",
        pytest.param("fsdp-full", marks=[pytest.mark.wider, needs_fsdp2_full_state]),
    ],
)
def test_a_model_with_code_of_its_own_loads_from_each_export(tmp_path, model, backend):
    for name, text in CODE.items():
        (model / name).write_text(text)
    edit_config(model / "config.json", model_type="tiny", architectures=["TinyLM"], auto_map=AUTO_MAP)
    weights, _ = run_ranks(train_with_code, 2, tmp_path, backend)
    run_ranks(check_with_code, 1, tmp_path, weights)


def convert_mean_of_copies(model, destination):
    for step in (1, 2):
        checkpoint = shutil.copytree(model, model.with_name("copies") / f"checkpoint-{step}")
        transformers.TrainerState(global_step=step).save_to_json(checkpoint / "trainer_state.json")
    convert(model.with_name("copies"), destination, average=2)


def test_a_multimodal_merge_has_the_bases_processor(tmp_path):
    pytest.importorskip("PIL")
    model = adapted(tmp_path, "renamed")
    tokenizer = new_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["w3"]})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8, image_mean=[0.1, 0.2, 0.3])
    options = {"patch_size": 4, "image_token": "w3", "vision_feature_select_strategy": "full"}
    original = transformers.LlavaProcessor(images, tokenizer, chat_template="w3 w4", **options)
    original.save_pretrained(tmp_path / "base")
    convert(tmp_path / "adapter", tmp_path / "out", merge_lora=True)
    convert(tmp_path / "out", tmp_path / "again", dtype="float32")
    convert_mean_of_copies(tmp_path / "out", tmp_path / "mean")
    inputs = {"images": torch.arange(768).view(3, 16, 16).byte(), "text": "w3 w4", "return_tensors": "pt"}
    for folder in (tmp_path / "out", tmp_path / "again", tmp_path / "mean"):
        assert_same_outputs(folder, model)
        processor = transformers.AutoProcessor.from_pretrained(folder)
        torch.testing.assert_close(dict(processor(**inputs)), dict(original(**inputs)))
        assert processor.apply_chat_template([{"role": "user", "content": "x"}]) == "w3 w4"


def test_a_diffusers_model_loads_with_what_lay_beside_it(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(8, norm_num_groups=2, layers_per_block=1, **blocks).eval()
    unet.save_pretrained(tmp_path / "unet", safe_serialization=False)
    diffusers.DDPMScheduler(num_train_timesteps=7).save_pretrained(tmp_path / "unet/scheduler")
    edit_config(tmp_path / "unet/config.json", _class_name="FSDPUNet2DModel")
    convert(tmp_path / "unet", tmp_path / "out")
    convert_mean_of_copies(tmp_path / "unet", tmp_path / "mean")
    for folder in (tmp_path / "out", tmp_path / "mean"):
        loaded, noise = diffusers.AutoModel.from_pretrained(str(folder)), torch.randn(1, 3, 8, 8)
        torch.testing.assert_close(loaded(noise, 1).sample, unet(noise, 1).sample)
        assert diffusers.DDPMScheduler.from_pretrained(folder / "scheduler").config.num_train_timesteps == 7


def save_with_a_hook(folder):
    job = jobs.Job("zero2", kind="llama")
    job.train(1)
    job.accelerator.register_save_state_pre_hook(lambda _, __, path: new_tokenizer().save_pretrained(path))
    job.accelerator.register_save_state_pre_hook(lambda _, __, path: fill(Path(path), ["classes.csv"]))
    CheckpointManager(job.accelerator).save_state(folder)


def test_the_unsharded_copy_has_what_a_hook_saved_and_damage_to_that_is_found(tmp_path):
    fill(tmp_path / "saved", ["mine.txt"])
    run_ranks(save_with_a_hook, 1, tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved/unsharded/model")("w1").input_ids == [3]
    assert not (tmp_path / "saved/unsharded/model/mine.txt").exists()
    assert (tmp_path / "saved/unsharded/model/classes.csv").is_file()
    shutil.rmtree(tmp_path / "saved/unsharded")
    convert(tmp_path / "saved", tmp_path / "whole")
    assert beside_weights(tmp_path / "whole") & {"classes.csv", "mine.txt"} == {"classes.csv"}
    files.cut_short(tmp_path / "saved/tokenizer.json")
    with pytest.raises(DamageError, match=r"tokenizer\.json"):
        convert(tmp_path / "saved", tmp_path / "out")
    next((tmp_path / "saved").rglob("*optim_states.pt")).unlink()
    assert not recover(tmp_path / "saved", tmp_path / "recovered").is_whole
    assert (tmp_path / "recovered/classes.csv").is_file()


def test_an_added_adapter_keeps_its_generation_config(tmp_path):
    model = tiny("LlamaForCausalLM")
    model.generation_config.max_new_tokens = 7
    model.add_adapter(peft.LoraConfig(r=2))
    model.save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").max_new_tokens == 7


def train_an_added_adapter(folder, backend):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    model.generation_config.max_new_tokens = 7
    model.add_adapter(peft.LoraConfig(r=2))
    train(folder, backend, model)


@pytest.mark.parametrize("backend", [pytest.param("single", marks=pytest.mark.wider), "zero3"])
def test_a_trained_added_adapter_keeps_it_in_each_export(tmp_path, model, backend):
    run_ranks(train_an_added_adapter, 1, tmp_path, backend)
    convert(tmp_path / "run", tmp_path / "out")
    convert(tmp_path / "run", tmp_path / "merged", merge_lora=True)
    convert(tmp_path / "run", tmp_path / "mean", merge_lora=True, average=2)
    prune(tmp_path / "run", keep_resumable=1, yes=True)
    for name in ("out", "merged", "mean", "run/checkpoint-1", "run/checkpoint-2"):
        assert transformers.GenerationConfig.from_pretrained(tmp_path / name).max_new_tokens == 7, name


def embed(model):
    return model.encode(["w1 w2 w3", "w9 w4"], prompt_name="query", convert_to_tensor=True)


def new_embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    parts = [modules.Transformer(str(folder / "bert")), modules.Pooling(16), modules.Dense(16, 8), modules.Normalize()]
    return SentenceTransformer(modules=parts, device="cpu", prompts={"query": "w7 "})


def train_embedder(folder, backend):
    job = jobs.Job(backend, model=new_embedder(folder))
    manager, weights = CheckpointManager(job.accelerator), []
    for step in (1, 2):
        output = job.model({"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)})
        job.accelerator.backward(output["sentence_embedding"].sum())
        job.optimizer.step()
        manager.save_state(folder / f"run/checkpoint-{step}")
        weights.append(job.weights())
    return weights


def check_embedder(folder, weights):
    from sentence_transformers import SentenceTransformer

    convert(folder / "run", folder / "out")
    convert(folder / "run", folder / "mean", average=2, dtype="float32")
    prune(folder / "run", keep_resumable=1, yes=True)
    convert(folder / "run/checkpoint-1", folder / "of-cut")
    mean = {name: (weights[0][name].float() + weights[1][name].float()) / 2 for name in weights[0]}
    wanted = {"out": weights[1], "mean": mean, "of-cut": weights[0]}
    wanted |= {f"run/checkpoint-{step}/unsharded/model": weights[step - 1] for step in (1, 2)}
    for name, state in wanted.items():
        original, loaded = new_embedder(folder), SentenceTransformer(str(folder / name), device="cpu").float()
        original.load_state_dict(state, strict=False)
        torch.testing.assert_close(embed(loaded), embed(original), atol=4e-3 if name == "mean" else 1e-6, rtol=0)
        dense = loaded[2].linear.weight
        torch.testing.assert_close(dense, state["2.linear.weight"].float(), atol=2e-3, rtol=0)
    job = jobs.Job("single", model=new_embedder(folder))
    CheckpointManager(job.accelerator).load_state(folder / "run/checkpoint-1", only="weights")
    assert torch.equal(job.module[2].linear.weight, weights[0]["2.linear.weight"].float())


@pytest.mark.parametrize("backend", ["zero3", pytest.param("zero2", marks=pytest.mark.wider)])
def test_a_sentence_transformer_loads_from_each_export(tmp_path, backend):
    pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=jobs.VOCABULARY, **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    new_tokenizer().save_pretrained(tmp_path / "bert")
    weights, _ = run_ranks(train_embedder, 2, tmp_path, backend)
    run_ranks(check_embedder, 1, tmp_path, weights)
