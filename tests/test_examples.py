"""The README's snippets, every example and every launch file, run as they are written."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, PartialState

import accel_ckpt
from tests.support import data, jobs
from tests.support.command import command
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CXX": "no-compiler"}


def snippets(language, page="README.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_manager_snippets(folder):
    os.chdir(folder)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(cpu=True)
    plugins = {
        name: DeepSpeedPlugin(hf_ds_config=jobs.deepspeed_config(3), zero3_init_flag=False)
        for name in ("student", "teacher")
    }
    accelerator, model = Accelerator(deepspeed_plugins=plugins), jobs.new_model("llama")
    assert accelerator.num_processes == 2
    samples = [{"input_ids": data.sample(n), "labels": data.sample(n)} for n in range(20)]
    student, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(samples, 2)
    )
    accelerator.state.select_deepspeed_plugin("teacher")
    teacher = accelerator.prepare(jobs.new_model("llama"))
    accelerator.state.select_deepspeed_plugin("student")
    names = {"accelerator": accelerator, "student": student, "teacher": teacher}
    exec(snippets("python")[0], names)
    names |= {"model": student, "optimizer": optimizer, "loader": loader}
    exec(snippets("python", "docs/saving.md")[1], names)


def run_trainer_snippet(folder):
    exec(snippets("python")[2], {"trainer": new_trainer("zero2", folder, callback=None)})


def test_the_readme(tmp_path, monkeypatch):
    run_ranks(run_manager_snippets, 2, tmp_path)
    run_ranks(run_trainer_snippet, 2, tmp_path / "trainer")
    assert [entry.state for entry in accel_ckpt.ls(tmp_path / "trainer")] == ["complete"] * 3
    monkeypatch.chdir(tmp_path)
    exec(snippets("python")[1], names := {})
    assert isinstance(names["model"], transformers.LlamaForCausalLM)
    lines = [
        shlex.split(line)
        for block in snippets("sh")
        for line in block.splitlines()
        if re.match("accel-ckpt (?!run|rehearse)", line)
    ]
    assert [command(*line[1:]).status for line in lines] == [0] * 4


def test_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def run_example(name, config, *arguments):
    """With the environment that `accelerate launch` gives, and without its twenty seconds of imports."""
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(ROOT / "configs" / config))
    os.environ["ACCELERATE_CONFIG_DS_FIELDS"] = "deepspeed_config_file"
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [name, *map(str, arguments)]
    with redirect_stdout(printed := StringIO()):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue(), logged


def test_the_drop_in_example(tmp_path):
    unbroken = run_ranks(run_example, 2, "drop_in.py", "zero3.json", "--output", tmp_path)[0][0]
    resumed = run_ranks(
        run_example, 2, "drop_in.py", "zero3.json", "--output", tmp_path, "--load", tmp_path / "epoch-0"
    )
    assert re.findall(r"epoch \d on 2 ranks.*", resumed[0][0]) == re.findall(r"epoch 1 on 2 ranks.*", unbroken) != []


@pytest.mark.parametrize(
    ("name", "config", "file"),
    [
        ("trainer.py", "zero3.json", "model"),
        pytest.param(
            "lora.py",
            "zero2.json",
            "adapter_model",
            marks=[
                pytest.mark.wider,
                pytest.mark.needs("transformers", "5", "its schedule fails when DeepSpeed drops an empty group"),
            ],
        ),
    ],
)
def test_the_trainer_examples(tmp_path, name, config, file):
    run_ranks(run_example, 2, name, config, "--output", tmp_path)
    assert accel_ckpt.inspect(tmp_path / "checkpoint-16").models[0].format == f"ZeRO-{config[4]}"
    assert (tmp_path / f"{file}.safetensors").read_bytes() == (
        tmp_path / f"checkpoint-16/{file}.safetensors"
    ).read_bytes()


def run_without_a_launcher(name, *arguments):
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [name, *map(str, arguments)]
    with redirect_stdout(printed := StringIO()):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return re.findall(r"loss \S+ on 2 ranks", printed.getvalue())


@pytest.mark.wider
def test_the_plain_deepspeed_example(tmp_path):
    def losses(output, epochs):
        return run_ranks(run_without_a_launcher, 2, "plain_deepspeed.py", "--output", output, "--epochs", epochs)[0]

    assert losses(tmp_path / "run", 1) + losses(tmp_path / "run", 2) == losses(tmp_path / "unbroken", 2) != []


def launch(config, script, *arguments):
    line = ["accelerate", "launch", "--config_file", f"configs/{config}", f"examples/{script}", *map(str, arguments)]
    done = subprocess.run(line, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def test_the_distillation_example_under_the_launcher(tmp_path):
    run_ranks(run_example, 2, "distil.py", "zero3.json", "--output", tmp_path, "--steps", 2)
    output = launch("distil.yaml", "distil.py", "--output", tmp_path, "--steps", 3, "--load", tmp_path / "step-2")
    assert re.findall(r"step (\d) on 2 ranks", output) == ["3"]
    assert float(re.search(r"logits differ from the live student's by (\S+)", output)[1]) < 0.02


@pytest.mark.wider
def test_the_slurm_job_saves_and_requeues_and_the_run_goes_on(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    scontrol.chmod(0o755)
    environment = ENVIRONMENT | {
        "PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_JOB_ID": "7",
    }
    line = [
        "bash",
        "examples/requeue.sbatch",
        "--output",
        tmp_path / "run",
        "--epochs",
        "1000",
        "--every-steps",
        "100000",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, cwd=ROOT, env=environment, start_new_session=True, **pipes) as job:
        try:
            assert any("on 2 ranks" in printed for printed in job.stdout)
            job.send_signal(signal.SIGUSR1)
            output = job.communicate(timeout=60)[0]
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGTERM)
    assert "scontrol requeue 7" in output
    (saved,) = accel_ckpt.ls(tmp_path / "run")
    epochs = saved.step // 8 + 1
    output = launch("zero2.yaml", "long_run.py", "--output", tmp_path / "run", "--epochs", epochs)
    assert f"Resumed at step {saved.step} " in output
    assert accel_ckpt.ls(tmp_path / "run")[-1].step == 8 * epochs


WITHOUT_DEEPSPEED = """
import sys, torch, accelerate
from accel_ckpt import CheckpointManager, CheckpointCallback
from accel_ckpt.cli import main

accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(torch.nn.Linear(2, 2))
CheckpointManager(accelerator).load_state(CheckpointManager(accelerator).save_state("saved"))
sys.argv[1:] = ["convert", "saved", "model"]
main()
"""


@pytest.mark.wider
def test_a_deepspeed_that_cannot_be_imported_does_no_harm(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise RuntimeError('CUDA_HOME does not exist')")
    subprocess.run([sys.executable, "-c", WITHOUT_DEEPSPEED], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "model/model.safetensors").is_file()


def train_an_adapter(base, root):
    torch.manual_seed(0)
    jobs.new_model("llama").save_pretrained(own := base / os.environ["RANK"])
    trainer = new_trainer("zero3", root, "lora", max_steps=4, save_steps=1, eval_strategy="steps", eval_steps=1)
    trainer.model.peft_config["default"].base_model_name_or_path = str(own)
    trainer.train()


def test_the_page_on_everyday_work(tmp_path, monkeypatch):
    run_ranks(train_an_adapter, 2, tmp_path / "base", tmp_path / "runs/tune")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", ENVIRONMENT["PATH"])
    (script,) = snippets("python", "docs/everyday.md")
    Path("evaluate.py").write_text(f"measure_accuracy = lambda folder: int(folder[-1]) / 10\n{script}")
    lines = [shlex.split(line) for block in snippets("sh", "docs/everyday.md") for line in block.splitlines()]
    assert [(outcome.status, outcome.err * outcome.status) for outcome in (command(*line[1:]) for line in lines)] == [
        (0, "")
    ] * 8
    left = [(entry.step, entry.state, entry.metrics["accuracy"]) for entry in accel_ckpt.ls("runs/tune")]
    assert left == [(2, "weights only", 0.93), (3, "weights only", 0.3), (4, "complete", 0.4)]
    for folder in ("best", "averaged"):
        assert not any(transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())
