"""`convert` by the plan that a save stored, against `convert` by a model built from the config."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import tokenizers
import transformers

from accel_ckpt import CheckpointManager, convert
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.hf.tokenizer_files import TokenizerFiles
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.location import LocalPath
from accel_ckpt.store.checksums import record_file
from accel_ckpt.store.manifest import Manifest
from tests.support.files import tree
from tests.support.jobs import Job, new_accelerator
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer

PLAN = "model_info/model/export_plan.json"
KINDS = ("tied", "mixtral", "lora")
WITHOUT_LIBRARIES = """
import sys, accel_ckpt
for folder in sys.argv[1:]:
    accel_ckpt.convert(folder, folder + "-stored")
assert not {"torch", "transformers", "peft"} & set(sys.modules)
"""


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)).start()


def save_twice(folder, backend, kind):
    job, tokenizer = Job(backend, kind=kind, accelerator=new_accelerator(backend)), transformers.ByT5Tokenizer()
    calls = counting(ExportPlan, "to_json"), counting(type(tokenizer), "save_vocabulary")
    manager = CheckpointManager(job.accelerator, tokenizer=tokenizer, unsharded=False)
    for _ in range(2):
        job.train(1)
        manager.save_state(folder / kind)
    return [call.call_count for call in calls], [line for line in logged if line.startswith("WARNING")]


def train(folder, backend, kind):
    trainer = new_trainer(backend, folder / f"run-{kind}", kind, max_steps=2, save_steps=1)
    call = counting(type(trainer.processing_class), "save_vocabulary")
    trainer.train()
    count = call.call_count
    trainer.processing_class.save_pretrained(folder / "tokenizer")
    return count


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for backend, kind in zip(("zero2", "single", "zero3"), KINDS, strict=True):
        assert run_ranks(save_twice, 1 + (backend == "zero3"), folder, backend, kind, deadline=40)[0] == ([1, 1], [])
    return folder


def with_plan(source, target, change):
    """A copy whose manifest agrees with the changed plan, as one that was made to do harm would. None removes it."""
    shutil.copytree(source, target)
    manifest = Manifest.read(LocalPath(target / "accel_ckpt.json"))
    if change:
        (target / PLAN).write_text(json.dumps(json.loads((target / PLAN).read_text()) | change))
        manifest.files[PLAN] = record_file(LocalPath(target / PLAN))
    else:
        (target / PLAN).unlink()
        del manifest.files[PLAN]
    (target / "accel_ckpt.json").write_bytes(manifest.to_bytes())
    return target


def test_our_checkpoints_convert_to_the_same_bytes_without_torch(saved, tmp_path):
    assert run_ranks(train, 1, saved, "zero3", "llama", deadline=40) == [1]
    sources = [*(saved / kind for kind in KINDS), saved / "run-llama/checkpoint-2"]
    assert tree(saved / "tokenizer").items() <= tree(sources[-1]).items()
    subprocess.run([sys.executable, "-c", WITHOUT_LIBRARIES, *sources], check=True)
    for source in sources:
        done = convert(with_plan(source, tmp_path / source.name, None), tmp_path / f"{source.name}-built")
        assert tree(source.with_name(f"{source.name}-stored")) == tree(tmp_path / f"{source.name}-built")
        assert convert(source, tmp_path / f"{source.name}-again").notes == done.notes


def test_a_stored_plan_chooses_no_path_and_runs_no_operator(saved, tmp_path):
    weight = {"source": "model.norm.weight", "offset": 0, "shape": [16], "strides": [1]}
    operation = {"operator": "neg.default", "arguments": {"self": {"input": 0}}, "inputs": [weight]}
    operation |= {"result": 0, "axes": [0], "numel": 16, "dtype": None}
    changes = [
        {"stem": "../escaped"},
        {"stem": "other"},
        {"files": {"../escaped": ""}},
        {"files": {"modeling.py": ""}},
        {"outputs": {str(tmp_path / "escaped"): {"a": weight}}},
        {"outputs": {"below": {"a": weight}}},
        {"outputs": {"": {"a": weight | {"offset": 1}}}},
        {"outputs": {"": {"a": weight | {"shape": [1 << 50], "strides": [0]}}}},
        {"outputs": {"": {"a": weight | {"source": {"inputs": [weight], "rows": 3}}}}},
        {"outputs": {"": {"a": weight | {"source": operation}}}},
        {"outside": {"a": "unknown"}},
        {"dtype": "bool"},
    ]
    convert(saved / "tied", tmp_path / "expected")
    for number, change in enumerate(changes):
        convert(with_plan(saved / "tied", tmp_path / str(number), change), tmp_path / "out" / str(number))
        assert tree(tmp_path / "out" / str(number)) == tree(tmp_path / "expected"), change
    assert not list(tmp_path.rglob("escaped*"))


def fast_tokenizer():
    words = tokenizers.models.WordLevel({"<unk>": 0, "a": 1, "b": 2}, unk_token="<unk>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="<unk>")


@pytest.mark.parametrize("new", [fast_tokenizer, transformers.ByT5Tokenizer])
def test_a_tokenizer_is_serialised_again_only_after_a_change(new):
    tokenizer, kept = new(), TokenizerFiles()
    changes = [
        lambda: tokenizer.add_tokens(["new"]),
        lambda: tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]}),
        lambda: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda: setattr(tokenizer, "chat_template", {"default": "a", "tools": "b"}),
        lambda: tokenizer.chat_template.update(tools="c"),
        lambda: setattr(tokenizer, "eos_token", "b"),
        lambda: setattr(tokenizer, "model_max_length", 7),
        lambda: tokenizer("a", truncation=True, padding="max_length"),
    ]
    if tokenizer.is_fast:
        changes.append(lambda: setattr(tokenizer.backend_tokenizer, "normalizer", tokenizers.normalizers.Lowercase()))
    for change in changes:
        kept.of(tokenizer)
        change()
        assert (files := kept.of(tokenizer)) == save_rules.files_written_by(tokenizer.save_pretrained)
        assert kept.of(tokenizer) is files
