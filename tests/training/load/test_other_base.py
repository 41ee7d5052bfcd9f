"""An adapter resumes on the base that it was trained on, however that is held, and on no other unless asked to."""

import tempfile
from functools import reduce

import peft
import pytest
import torch
import transformers

from accel_ckpt import CheckpointCallback, CheckpointError, CheckpointManager
from accel_ckpt.tiles import Placement
from accel_ckpt.training.state import samples
from accel_ckpt.training.state.digests import Span
from tests.support import data, jobs
from tests.support.arguments import new_arguments
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import On, RecordingTrainer

REFUSED, SILENT, ROUNDED = "refused", "", "They seem to be the same model in another dtype."


def adapted(base="same", start=0):
    """`start` seeds what a script draws anew each time that it runs."""
    torch.manual_seed(int(base == "another"))
    model = jobs.tiny_transformer("llama")
    torch.manual_seed(100 + start)
    options = {}
    if base == "fine-tuned":  # By less than bfloat16 would round it, and only under the adapter.
        weight = model.model.layers[1].self_attn.q_proj.weight.data
        weight *= 1 + torch.randn_like(weight) / 1000
    elif base == "loaded in bfloat16":
        model.bfloat16().float()
    elif base == "4-bit":
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = type(model).from_pretrained(folder, quantization_config=four_bits, device_map={"": "cpu"}).train()
    elif base == "new head":
        model.lm_head.reset_parameters()
        options["modules_to_save"] = ["lm_head"]
    elif base == "new tokens":
        model.resize_token_embeddings(jobs.VOCABULARY + 3, mean_resizing=False)
        options["modules_to_save"] = ["embed_tokens", "lm_head"]
    elif base == "new frozen token":
        model.model.embed_tokens.weight.data[-1].normal_()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def outcome(resume):
    """The end of the warning about the base, if the job resumes."""
    logged.clear()
    try:
        resume()
    except CheckpointError as error:
        assert "this job has others" in str(error) and "allow_other_base=True" in str(error)
        return REFUSED
    return "".join(line.rpartition(". ")[2] for line in logged if "this job has others" in line)


def new_trainer(backend, root, model, callback, events=(), **arguments):
    dataset = [{"input_ids": data.sample(index), "labels": data.sample(index)} for index in range(24)]
    arguments = new_arguments(backend, root, **({"max_steps": 4, "save_steps": 2} | arguments))
    callbacks = [*events, CheckpointCallback(**callback)]
    return RecordingTrainer(model, arguments, transformers.default_data_collator, dataset, callbacks=callbacks)


def first_run(backend, root, base="same", merges=False, callback=(), **arguments):
    model = adapted(base)

    def merge_for_generation(*_):
        model.merge_adapter()
        model.unmerge_adapter()

    events = [On(on_step_end=merge_for_generation)] if merges else []
    trainer = new_trainer(backend, root, model, dict(callback), events, **arguments)
    trainer.train()
    return trainer.losses


def second_run(backend, root, base, callback=(), **arguments):
    trainer = new_trainer(backend, root / "second", adapted(base, start=1), dict(callback), **arguments)
    return outcome(lambda: trainer.train(resume_from_checkpoint=str(root / "checkpoint-2"))), trainer.losses


def in_one_process(root):
    losses = first_run("single", root, callback={"background": True})
    assert second_run("single", root, "same") == (SILENT, losses[2:])
    for base in ("another", "fine-tuned", "new frozen token"):
        assert second_run("single", root, base) == (REFUSED, [])
    warning, on_purpose = second_run("single", root, "another", {"allow_other_base": True})
    assert "embed_tokens" in warning and len(on_purpose) == 2
    warning, rounded = second_run("single", root, "loaded in bfloat16")
    assert warning == ROUNDED and rounded == pytest.approx(losses[2:], abs=1e-3)

    first_run("single", root / "4-bit", "4-bit")
    assert second_run("single", root / "4-bit", "4-bit")[0] == SILENT
    assert second_run("single", root / "4-bit", "same")[0] == second_run("single", root, "4-bit")[0] == REFUSED
    assert len(second_run("single", root / "4-bit", "same", {"allow_other_base": True})[1]) == 2
    assert len(second_run("single", root, "4-bit", {"allow_other_base": True})[1]) == 2

    for base in ("new head", "new tokens"):
        losses = first_run("single", root / base, base)
        assert second_run("single", root / base, base) == (SILENT, losses[2:])

    first_run("single", root / "merged", merges=True)
    assert second_run("single", root / "merged", "same")[0].startswith("Training had changed them")
    assert second_run("single", root / "merged", "another")[0] == REFUSED


def test_trainer_tells_another_base_from_the_same_one(tmp_path):
    run_ranks(in_one_process, 1, tmp_path)


@pytest.mark.parametrize(
    ("backend", "other", "arguments"),
    [
        ("zero3", "fsdp", {}),
        pytest.param("fsdp", "zero2", {}, marks=pytest.mark.wider),
        pytest.param("fsdp1", "ddp", {}, marks=pytest.mark.wider),
        pytest.param("zero2", "zero3", {"save_only_model": True}, marks=pytest.mark.wider),
    ],
)
@needs_trainer_on_cpu_ranks
def test_trainer_tells_them_apart_in_any_layout(tmp_path, backend, other, arguments):
    """DeepSpeed holds the base in bfloat16, and the others in float32."""
    run_ranks(first_run, 2, backend, tmp_path, **arguments)
    assert run_ranks(second_run, 2, backend, tmp_path, "another", **arguments) == [(REFUSED, [])] * 2
    warning, losses = run_ranks(second_run, 3, other, tmp_path, "same", **arguments)[0]
    assert warning == (ROUNDED if (backend, other) == ("fsdp", "zero2") else SILENT) and len(losses) == 2


def with_the_manager(backend, folder, base, **options):
    job = jobs.Job(backend, model=adapted(base))
    manager = CheckpointManager(job.accelerator, **options)
    if folder.exists():
        return outcome(lambda: manager.load_state(folder))
    job.accelerator.wait_for_everyone()
    job.train(1)
    return manager.save_state(folder)


def test_the_manager_takes_a_base_in_another_dtype_and_another_on_purpose(tmp_path):
    folder = tmp_path / "saved"
    run_ranks(with_the_manager, 2, "ddp", folder, "same", frozen="skip")
    assert run_ranks(with_the_manager, 2, "zero3", folder, "same", frozen="skip")[0] == ROUNDED
    assert run_ranks(with_the_manager, 2, "zero3", folder, "another", frozen="skip") == [REFUSED] * 2
    assert "embed_tokens" in run_ranks(with_the_manager, 1, "single", folder, "another", allow_other_base=True)[0]


def joined(ranks):
    return samples.in_order(reduce(samples.merge, ranks, {}))


def test_samples_do_not_depend_on_how_a_tensor_is_cut():
    whole = torch.arange(60.0).view(6, 10)
    expected = joined([{"weight": samples.take(Span.whole(whole))}])
    flat = [Span(whole.view(-1)[at : at + 20], 0, 20, at, 60) for at in (0, 20, 40)]
    columns = [
        Span(whole[:, at : at + 5].clone(), 0, 30, 0, 30, placement=Placement.one_box((6, 10), (6, 5), (0, at)))
        for at in (0, 5)
    ]
    assert len(set(expected["weight"])) == 16
    for spans in (flat, columns):
        assert joined({"weight": samples.take(span)} for span in spans) == expected
        assert joined([{"weight": samples.take(spans[0])}]) == {}
