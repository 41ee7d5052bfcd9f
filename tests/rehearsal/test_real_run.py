"""A rehearsal leaves the real run, its mirror, its trackers and the Hub alone."""

import errno
import http.server
import json
import logging
import os
import shutil
import sys
import types
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration

from accel_ckpt import CheckpointManager
from accel_ckpt.rehearsal.inside.shadow import Shadow
from accel_ckpt.rehearsal.records import Plan
from accel_ckpt.store.locks import lock_run
from tests.rehearsal import scripts
from tests.support import data, jobs
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.rehearsals import rehearse
from tests.support.servers import web_server
from tests.support.trainers import On, new_trainer


def state_of(folder):
    """With the folders' times, which tell of a file that was made and removed again."""
    paths = (folder, *folder.rglob("*"))
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def busy_trainer(base, is_real=False):
    """It uses its own paths, and not `args.output_dir`."""
    run = base / "run"
    logging.getLogger().addHandler(logging.FileHandler(base / "train.log", "w"))
    logging.error(f"started by {os.getpid()}")
    os.makedirs(run / "samples", exist_ok=True)
    (run / "settings.json").write_text(json.dumps({"pid": os.getpid()}))
    assert json.loads((run / "settings.json").read_text()) == {"pid": os.getpid()}

    def keep_results(state, control):
        trainer.save_model(str(base / "best"))
        trainer.model.save_pretrained(base / f"model-{state.global_step}")
        torch.save({"step": state.global_step}, base / "last.pt")
        safetensors.torch.save_file({"a": torch.rand(1)}, filename=run / "extra.safetensors")
        assert torch.load(base / "last.pt") == {"step": state.global_step}
        assert safetensors.torch.load_file(run / "extra.safetensors").keys() == {"a"}
        (run / "samples/new").write_bytes(os.urandom(4))
        os.replace(run / "samples/new", run / "samples/newest")
        if not is_real:
            shutil.rmtree(run / "checkpoint-2", ignore_errors=True)
            (run / "checkpoint-4/config.json").unlink(missing_ok=True)
        control.should_training_stop |= is_real and state.global_step == 4

    options = {"mirror": base / "mirror", "keep_last": 2}
    trainer = new_trainer("single", run, callback=options, others=[On(on_step_end=keep_results)], save_steps=2)
    trainer.train(resume_from_checkpoint=None if is_real else str(run / "checkpoint-4"))


def busy_loop(base, is_real=False):
    project = ProjectConfiguration(base / "project", automatic_checkpoint_naming=True, total_limit=1)
    project.iteration = 100 * os.getpid()
    job, loader = data.job_with_loader("single", "shuffled", count=8 if is_real else 40, project_config=project)
    with CheckpointManager(job.accelerator, base / "run", every_steps=2, mirror=base / "mirror") as checkpoints:
        checkpoints.resume()
        for batch in checkpoints.batches(loader):
            job.accelerator.backward(jobs.loss_of(job.model, batch))
            job.optimizer.step()
            job.optimizer.zero_grad()
            checkpoints.save_if_due()
            checkpoints.save_state(base / "latest")
            job.accelerator.save_model(job.model, base / "model")
            job.accelerator.save_state()


@pytest.mark.parametrize("script", [busy_trainer, pytest.param(busy_loop, marks=pytest.mark.wider)])
def test_a_live_run_is_left_as_it_is(tmp_path, script):
    run_ranks(script, 1, tmp_path, True)
    (tmp_path / "run/SAVE").touch()
    lock = lock_run(tmp_path / "run", tmp_path / "run")
    before = {path: state for path, state in state_of(tmp_path).items() if ".lease" not in path.name}
    found = rehearse(script, tmp_path, steps=3)
    assert (found.result, found.saved_step) == ("exact", 3), found.summary
    after = state_of(tmp_path)
    changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    assert {path.name for path in changed if not path.name.startswith(".accel_ckpt.lock")} == set()
    lock.require_held()


def starts_afresh(base):
    shutil.rmtree(base / "runs")
    scripts.unedited(base / "runs/a")


def test_a_script_that_clears_its_folder_does_not_clear_the_real_one(tmp_path):
    (tmp_path / "runs/a/checkpoint-9").mkdir(parents=True)
    (tmp_path / "runs/a/checkpoint-9/model.safetensors").write_bytes(b"weights")
    before = state_of(tmp_path)
    found = rehearse(starts_afresh, tmp_path, steps=1)
    assert (found.result, found.saved_step) == ("failed", 1)  # It removes the rehearsal's checkpoint.
    assert state_of(tmp_path) == before


def prepares_its_folder(base):
    os.makedirs(base / "runs/a", exist_ok=True)
    (base / "runs/a/settings.json").write_text("{}")
    scripts.unedited(base / "runs/a")


@pytest.mark.wider
def test_what_a_script_makes_before_it_names_its_folder_is_removed(tmp_path):
    found = rehearse(prepares_its_folder, tmp_path, steps=1)
    assert found.result == "exact", found.summary
    assert not list(tmp_path.iterdir())


def keeps_files_beside_its_run(base):
    (base / "best.pkl").write_bytes(b"of the rehearsal")
    (base / "run/status").write_text("of the rehearsal")
    os.replace(base / "run/status", base / "status.json")
    assert (base / "best.pkl").read_text() == (base / "status.json").read_text() == "of the rehearsal"
    (base / "old.log").unlink(missing_ok=True)
    os.replace(base / "rotated.log", base / "run/rotated.log.1")
    shutil.rmtree(base / "logs")
    (base / "logs").mkdir()
    (base / "logs/train.log").write_text("of the rehearsal")
    (base / "scratch").write_bytes(b"")
    (base / "scratch").unlink()
    scripts.unedited(base / "run")


def test_files_beside_the_run_are_neither_replaced_nor_removed(tmp_path):
    (tmp_path / "run/checkpoint-9").mkdir(parents=True)
    (tmp_path / "logs").mkdir()
    paths = [tmp_path / name for name in ("best.pkl", "status.json", "old.log", "rotated.log", "logs/train.log")]
    for path in paths:
        path.write_text("real")
    found = rehearse(keeps_files_beside_its_run, tmp_path, steps=1)
    assert found.result == "exact", found.summary
    assert {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()} == dict.fromkeys(paths, "real")


def renames(base, is_on_another_disk):
    """The results of renames from a new folder into the run's, where the rehearsal's own lie elsewhere."""
    stock = os.replace

    def replace(source, target):
        if Path(source).is_relative_to(base / "new") and is_on_another_disk:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        stock(source, target)

    os.replace = replace
    Shadow(Plan(str(base / "own/start"), str(base / "own/files"), 1)).divert_files()
    for folder in ("new/a", "new/b", "run/empty", "run/full"):
        (base / folder).mkdir(parents=True)
    for file in ("new/a/weights", "new/b/weights", "new/file", "run/full/other"):
        (base / file).write_bytes(b"")
    os.replace(base / "new/a", base / "run/empty")
    with pytest.raises(OSError, match="not empty"):
        os.replace(base / "new/b", base / "run/full")
    with pytest.raises(IsADirectoryError):
        os.replace(base / "new/file", base / "run/full")
    return [sorted(os.listdir(base / folder)) for folder in ("run/empty", "run/full", "new")]


@pytest.mark.parametrize("is_on_another_disk", [False, True])
def test_a_diverted_rename_acts_as_a_rename(tmp_path, is_on_another_disk):
    (tmp_path / "run/checkpoint-9").mkdir(parents=True)
    assert run_ranks(renames, 1, tmp_path, is_on_another_disk) == [[["weights"], ["other"], ["b", "file"]]]
    assert os.listdir(tmp_path / "run") == ["checkpoint-9"]


class Refusing(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.path)
        self.send_error(400)

    do_PUT = do_DELETE = do_POST


def publishes(base, url):
    """wandb is not installed here, so a module stands for it. The trackers that count calls are real subclasses."""
    huggingface_hub.constants.HF_HUB_OFFLINE = False
    huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = url
    sys.path.insert(0, str(base))
    import wandb

    def note(*_, **__):
        (base / "tracked").write_bytes(b"")

    body = {"name": "own", "requires_logging_directory": False, "tracker": None, "start": note, "log": note}
    tracker = types.new_class("Own", (GeneralTracker,), exec_body=lambda names: names.update(body))()
    accelerator = jobs.new_accelerator("single", log_with=tracker)
    accelerator.init_trackers("project")
    accelerator.log({"loss": 1})
    wandb.init(mode="online")

    class Tracker(transformers.integrations.TensorBoardCallback):
        __init__, on_log = object.__init__, note
        on_train_begin = on_train_end = note

    def upload(state, control):
        trainer.push_to_hub()
        trainer.model.push_to_hub("someone/model", token="dummy")
        huggingface_hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=name, token="dummy")
        huggingface_hub.HfApi(url, token="dummy").merge_pull_request(name, 1)
        if hasattr(huggingface_hub, "create_bucket"):
            huggingface_hub.create_bucket("someone/checkpoints", token="dummy")

    arguments = {"push_to_hub": True, "hub_token": "dummy", "report_to": "wandb", "logging_steps": 1}
    name = huggingface_hub.HfApi(url, token="dummy").create_repo("model").repo_id
    trainer = new_trainer("single", base / "run", callback=None, others=[Tracker(), On(on_log=upload)], **arguments)
    trainer.train()


def test_trackers_and_the_hub_hear_nothing(tmp_path):
    (tmp_path / "wandb.py").write_text(
        "def init(mode):\n    if mode != 'disabled':\n        open(__file__ + '.online', 'wb').close()\n"
    )
    with web_server(tmp_path, handler=Refusing) as hub:
        found = rehearse(publishes, tmp_path, hub.url, steps=1)
        assert found.result == "exact", found.summary
        assert ({path.name for path in tmp_path.iterdir()} - {"__pycache__"}, hub.requests) == ({"wandb.py"}, [])
        with pytest.raises(RanksFailed):  # Without the rehearsal, each of them is called.
            run_ranks(publishes, 1, tmp_path, hub.url)
        assert hub.requests == ["/api/repos/create"]
    assert Path(tmp_path, "tracked").exists() and Path(tmp_path, "wandb.py.online").exists()
