"""What a load of weights alone takes from each kind of source, and that its proof holds."""

import fractions
import re

import pytest
import torch

from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.load import reshard
from tests.support import jobs, servers
from tests.support.ranks import logged, run_ranks


class Counting(jobs.Net):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)


def from_each_source(backend, root, url):
    accelerator = jobs.new_accelerator(backend)
    job = jobs.Job(backend, model=Counting(), accelerator=accelerator)
    job.train(1)
    job.module.count = 7
    CheckpointManager(accelerator, unsharded=False).save_state(root / "saved")
    saved = job.weights()
    if accelerator.is_main_process:
        torch.save(saved, root / "file.pt")
        torch.save({n: t for n, t in saved.items() if not n.startswith("tower")}, root / "trained.pt")
        torch.save({n: t for n, t in saved.items() if n != "scale"}, root / "lacking.pt")
    accelerator.wait_for_everyone()

    def load(source, **options):
        accelerator.free_memory()
        logged.clear()
        torch.manual_seed(1)
        job = jobs.Job(backend, model=Counting(), accelerator=accelerator)
        CheckpointManager(accelerator).load_state(source, only="weights", **options)
        return job.weights()

    for source in (root / "saved", root / "file.pt", f"{url}/file.pt", f"{url}/saved"):
        jobs.assert_same_tensors(load(source), saved)
        if accelerator.is_main_process:
            proved = re.search(rf"Proved (\d+) tensors .* against the files in {source}", logged[-1])
            assert int(proved[1]) >= len(list(job.module.parameters())), logged
    assert torch.equal(load(root / "trained.pt")["scale"], saved["scale"])
    assert not accelerator.is_main_process or "does not hold tower.weight" in logged[0]
    with pytest.raises(CheckpointError, match="it lacks scale"):
        load(root / "lacking.pt")
    assert load(root / "lacking.pt", strict=False)["scale"] == 1
    reshard.fill = lambda *_: None
    with pytest.raises(CheckpointError, match="is not the one that was saved"):
        load(root / "saved", strict=False)


@pytest.mark.parametrize("backend", [pytest.param("ddp", marks=pytest.mark.wider), "zero3"])
def test_folders_files_and_urls_are_loaded_and_proved(backend, tmp_path):
    with servers.web_server(tmp_path) as server:
        run_ranks(from_each_source, 2, backend, tmp_path, server.url, deadline=40)


class Noting(jobs.Net):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def with_a_loss_of_its_own(root, url):
    accelerator = jobs.new_accelerator("single")

    def start(value, note=None):
        accelerator.free_memory()
        model, temperature = Noting(), torch.nn.Parameter(torch.full((2,), value))
        model.note = note
        accelerator.prepare(model, torch.optim.SGD([*model.parameters(), temperature], lr=0.1))
        return model, temperature, CheckpointManager(accelerator, unsharded=False)

    note = {"seen": [3, "a"], "scale": torch.tensor([0.5])}
    start(7.0, note)[2].save_state(root / "plain")
    start(7.0, fractions.Fraction(1, 3))[2].save_state(root / "object")
    for source in (root / "plain", f"{url}/plain"):
        model, temperature, manager = start(1.0)
        manager.load_state(source, only="weights")
        assert temperature.tolist() == [7.0, 7.0] and model.note == note
    model, temperature, manager = start(1.0)
    with pytest.raises(CheckpointError, match="accel-ckpt copy"):
        manager.load_state(f"{url}/object", only="weights")
    assert temperature.tolist() == [1.0, 1.0] and model.note is None


def test_a_url_gives_what_is_in_no_weights_file_or_is_refused(tmp_path):
    with servers.web_server(tmp_path) as server:
        run_ranks(with_a_loss_of_its_own, 1, tmp_path, server.url, deadline=40)


def taken_by_a_hook(root):
    accelerator = jobs.new_accelerator("single")
    accelerator.register_save_state_pre_hook(lambda _, weights, folder: torch.save(weights.pop(), f"{folder}/own.pt"))
    job = jobs.Job("single", accelerator=accelerator)
    CheckpointManager(accelerator, unsharded=False).save_state(root)
    saved = job.weights()
    accelerator.free_memory()
    job = jobs.Job("single", seed=1, accelerator=accelerator)
    with pytest.raises(CheckpointError, match="Register the load hook"):
        CheckpointManager(accelerator).load_state(root, only="weights")
    accelerator.register_load_state_pre_hook(lambda held, at: held.pop().load_state_dict(torch.load(f"{at}/own.pt")))
    CheckpointManager(accelerator).load_state(root, only="weights")
    jobs.assert_same_tensors(job.weights(), saved)


def test_a_model_that_a_save_hook_took_goes_to_the_load_hooks(tmp_path):
    run_ranks(taken_by_a_hook, 1, tmp_path, deadline=40)


def under_crossed_names(folder):
    accelerator = jobs.new_accelerator("single")
    first, second = accelerator.prepare(jobs.Net(), jobs.Net())
    CheckpointManager(accelerator, models={"student": first, "teacher": second}).save_state(folder)
    manager = CheckpointManager(accelerator, models={"teacher": first, "policy": second})
    with pytest.raises(CheckpointError, match="holds the models student, teacher, but this job has teacher, policy"):
        manager.load_state(folder, only="weights")


def test_a_name_that_both_sides_have_never_goes_to_another_model(tmp_path):
    run_ranks(under_crossed_names, 1, tmp_path)
