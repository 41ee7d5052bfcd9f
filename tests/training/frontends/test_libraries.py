"""TRL's and sentence-transformers' trainers: checkpoints open, resume exactly, and the best is loaded at the end."""

import shutil

import peft
import pytest
import tokenizers
import torch
import transformers

from accel_ckpt import CheckpointCallback, CheckpointError, convert
from tests.matrix.setups import lora
from tests.support import files, jobs
from tests.support.arguments import new_arguments
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import On

datasets = pytest.importorskip("datasets")
sentence_transformers = pytest.importorskip("sentence_transformers")
trl = pytest.importorskip("trl")


def save_bases(folder):
    words = ["[PAD]", "[UNK]", "[EOS]", *(f"w{number}" for number in range(jobs.VOCABULARY - 3))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[EOS]"}
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=jobs.VOCABULARY, **sizes))
    for name, model in (("llama", jobs.tiny_transformer("llama")), ("bert", bert)):
        model.save_pretrained(folder / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder / name)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    run_ranks(save_bases, 1, folder := tmp_path_factory.mktemp("bases"))
    return folder


def texts(*columns):
    data = {name: [f"w{row} w{(row * n) % 30} " for row in range(16)] for n, name in enumerate(columns, 2)}
    dataset = datasets.Dataset.from_dict(data)
    return {"train_dataset": dataset, "eval_dataset": dataset.select(range(4))}


def embedding_trainer(bases, arguments):
    from sentence_transformers.sentence_transformer import losses, modules

    args = arguments(sentence_transformers.SentenceTransformerTrainingArguments)
    parts = [modules.Transformer(str(bases / "bert")), modules.Pooling(16)]
    model = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    loss = losses.MultipleNegativesRankingLoss(model)
    return sentence_transformers.SentenceTransformerTrainer(model, args, loss=loss, **texts("anchor", "positive"))


def trl_trainer(kind, bases, arguments):
    options = {"max_completion_length": 3, "num_generations": 2} if kind == "GRPO" else {}
    args = arguments(getattr(trl, f"{kind}Config"), gradient_checkpointing=False, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(bases / "llama")
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(bases / "llama")}
    if kind == "DPO":  # Given a PEFT model, TRL adds a frozen copy of its adapter as the reference.
        model = peft.get_peft_model(model, lora(init_lora_weights=False, modules_to_save=["norm"]))
    elif kind == "GRPO":
        given["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[kind]
    return getattr(trl, f"{kind}Trainer")(model, args=args, **given, **texts(*columns))


def train(kind, backend, bases, root, is_resuming):
    """The best is the first checkpoint: the metric is the step."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    steps = {"max_steps": 4, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}

    def arguments(config, **options):
        return new_arguments(backend, root, kind=config, **best, **steps, **options)

    torch.manual_seed(0)
    trainer = embedding_trainer(bases, arguments) if kind == "embedding" else trl_trainer(kind, bases, arguments)
    for parameter in trainer.model.parameters() if is_resuming else ():
        parameter.data.add_(float(parameter.requires_grad))
    evaluate, weights = trainer.evaluate, {}
    trainer.evaluate = lambda *given, **named: evaluate(*given, **named) | {"eval_step": trainer.state.global_step}
    trainer.add_callback(
        On(on_save=lambda state, _: weights.update({state.global_step: jobs.full_weights(trainer.model)}))
    )
    trainer.add_callback(CheckpointCallback(trainer))
    trainer.train(resume_from_checkpoint=True)
    return weights | {"end": jobs.full_weights(trainer.model)}, logged


def reopen(kind, folder):
    if kind == "embedding":
        return sentence_transformers.SentenceTransformer(str(folder), device="cpu").state_dict()
    if kind == "DPO":
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        model.load_adapter(folder / "ref", "ref")
        return model.state_dict()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("embedding", "ddp"),
        pytest.param("embedding", "zero2", marks=pytest.mark.wider),
        pytest.param("embedding", "zero3", marks=pytest.mark.wider),
        ("SFT", "zero3"),
        pytest.param("DPO", "zero2", marks=pytest.mark.wider),
        pytest.param("GRPO", "zero2", marks=pytest.mark.wider),
    ],
)
def test_checkpoints_open_resume_and_give_the_best(tmp_path, bases, kind, backend):
    (unbroken, _), _ = run_ranks(train, 2, kind, backend, bases, tmp_path, False)
    jobs.assert_same_tensors(unbroken["end"], unbroken[2])
    assert any(not torch.equal(tensor, unbroken[2][name]) for name, tensor in unbroken[4].items())
    (opened,) = run_ranks(reopen, 1, kind, tmp_path / "checkpoint-4")
    jobs.assert_same_tensors({name: t.to(unbroken[4][name].dtype) for name, t in opened.items()}, unbroken[4])
    if kind == "embedding":
        convert(tmp_path / "checkpoint-4", tmp_path / "converted")
        assert files.tree(tmp_path / "converted/1_Pooling") == files.tree(tmp_path / "checkpoint-4/1_Pooling") != {}
        jobs.assert_same_tensors(run_ranks(reopen, 1, kind, tmp_path / "converted")[0], opened)
    shutil.rmtree(tmp_path / "checkpoint-4")
    (resumed, log), _ = run_ranks(train, 2, kind, backend, bases, tmp_path, True)
    jobs.assert_same_tensors(resumed[4], unbroken[4])
    jobs.assert_same_tensors(resumed["end"], unbroken[2])
    assert not [line for line in log if "not as they were saved" in line]


def embed(model):
    return model.encode(["w1 w2 w3", "w9 w4"], convert_to_tensor=True)


def adapter_below_a_dense_layer(bases, root, **options):
    from sentence_transformers.sentence_transformer import losses, modules

    kind = sentence_transformers.SentenceTransformerTrainingArguments
    parts = [modules.Transformer(str(bases / "bert")), modules.Pooling(16), modules.Dense(16, 8)]
    model = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    args, loss = new_arguments("single", root, kind=kind, max_steps=2), losses.MultipleNegativesRankingLoss(model)
    trainer = sentence_transformers.SentenceTransformerTrainer(model, args, loss=loss, **texts("anchor", "positive"))
    trainer.add_callback(CheckpointCallback(trainer, **options))
    return trainer


def train_and_convert(bases, root):
    (trainer := adapter_below_a_dense_layer(bases, root)).train()
    results = [convert(root, root / f"out-{merges}", merge_lora=merges) for merges in (False, True)]
    opened = [sentence_transformers.SentenceTransformer(str(result.path), device="cpu") for result in results]
    return embed(trainer.model), list(map(embed, opened)), " ".join(note for result in results for note in result.notes)


def test_an_embedding_models_adapter_converts_and_merges(tmp_path, bases):
    [(live, converted, notes)] = run_ranks(train_and_convert, 1, bases, tmp_path)
    torch.testing.assert_close(converted, [live, live])
    assert "left out" not in notes and "PEFT does not save" not in notes


def resume_onto_bases(bases, root, background):
    def resume(change, **options):
        logged.clear()
        trainer = adapter_below_a_dense_layer(bases, root, **options)
        next(p for p in trainer.model.parameters() if not p.requires_grad).data += change
        trainer.train(resume_from_checkpoint=str(root / "checkpoint-2"))
        return "".join(logged).count("this job has others")

    adapter_below_a_dense_layer(bases, root, background=background).train()
    with pytest.raises(CheckpointError, match="Start from the same base model"):
        resume(1)
    return resume(0), resume(1, allow_other_base=True)


@pytest.mark.parametrize("background", [False, True])
def test_an_embedding_models_adapter_notices_another_base(tmp_path, bases, background):
    assert run_ranks(resume_onto_bases, 1, bases, tmp_path, background) == [(0, 1)]
