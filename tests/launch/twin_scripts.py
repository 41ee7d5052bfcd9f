"""Generated scripts that know nothing of accel_ckpt. Each notes all that it sees, and must see the same with us."""

import atexit
import copy
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import load_file

import accel_ckpt
from tests.support import engines, jobs
from tests.support.arguments import new_arguments

WEIGHTS = "model.safetensors"
SAVES = ("save", "save_in_a_thread", "save_in_a_handler", "save_on_rank_0")
USES = ("exists", "read", "open_lazily", "list", "copy", "move", "delete_older", "shell", "fork", "pool", "load", "add")
BETWEEN = ("draw", "evaluate", "train", "new_fold")
TRAINERS = ("plain", "copied", "pickled", "sharing", "reading_subclass", "drawing", "reading", "slimming")
ENDINGS = ("return", "exit", "raise", "_exit", "kill", "requeue", "exec", "atexit", "late_thread", "handler_exit")


def generate(seed):
    """Seeds in a row go through every kind of each part."""
    choices, lines = random.Random(seed), []
    for turn in (2 * seed, 2 * seed + 1):
        lines += ["train", SAVES[turn % 5 % len(SAVES)], *choices.sample(BETWEEN[:3], choices.randint(0, turn % 2))]
        lines += [USES[turn % len(USES)], choices.choice(USES), choices.choice(BETWEEN)]
    lines = [line for at, line in enumerate(lines) if not (line == "exists" and lines[at - 1] == "train")]
    lines += [f"trainer {TRAINERS[seed % len(TRAINERS)]}", "new_fold", "train", "save"]
    return [*lines, *choices.sample(BETWEEN[:3], seed % 2), f"end {ENDINGS[seed % len(ENDINGS)]}"]


def generate_for_an_engine(seed):
    """DeepSpeed's save is a collective, so no rank saves alone. Such a script has no Trainer."""
    lines = [line for line in generate(seed) if not line.startswith("trainer")]
    return ["save" if line == "save_on_rank_0" else line for line in lines]


def run(lines, folder, options, has_engine):
    """As the interpreter would, in a rank that has forked from the test's server."""
    multiprocessing.process._parent_process = None
    atexit._clear()
    if options is not None:
        accel_ckpt.install(**options)
        fsync = os.fsync
        os.fsync = lambda descriptor: time.sleep(0.002) or fsync(descriptor)  # So that the script is ahead of a save.
    status = 0
    try:
        script = (EngineScript if has_engine else Script)(folder)
        for line in lines:
            name, *arguments = line.split()
            script.note(line, getattr(script, name)(*arguments))
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    (folder / f"status-{os.environ['RANK']}").write_text(str(status))
    while len(list(folder.glob("status-*"))) < int(os.environ["WORLD_SIZE"]):  # Rank 0 hosts the store.
        time.sleep(0.005)
    os._exit(status + 100)


def tensors_in(file):
    return load_file(file) if file.name == WEIGHTS else torch.load(file, weights_only=False)["module"]


def sum_of(file):
    with open(file, "rb"):
        return sum(tensor.double().sum().item() for tensor in tensors_in(file).values())


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


class Reading(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        if self.args.should_save:
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            step = json.loads((folder / "trainer_state.json").read_text())["global_step"]
            (folder / "mine.txt").write_text(f"{step} {sum_of(folder / WEIGHTS)}")


class OnSave(transformers.TrainerCallback):
    def __init__(self, kind, output):
        self.kind, self.output, self.seen = kind, output, []

    def on_save(self, args, state, control, **_):
        folder = self.output / f"checkpoint-{state.global_step}"
        if self.kind == "drawing":
            self.seen.append(draws())
        elif self.kind == "reading" and args.should_save:
            self.seen.append([os.path.isfile(folder / WEIGHTS), sum_of(folder / WEIGHTS)])
        elif self.kind == "slimming" and args.should_save:
            (folder / "optimizer.pt").unlink()


class Script:
    weights = WEIGHTS

    def __init__(self, folder):
        self.out, self.saved, self.count, self.kept = folder / "out", [], 0, []
        self.rank = int(os.environ["RANK"])
        self.notes = folder / f"notes-{self.rank}.jsonl"
        self.start()
        transformers.set_seed(self.rank)
        self.model = None
        self.new_fold()

    def start(self):
        self.accelerator = Accelerator(cpu=True)
        assert self.accelerator.num_processes == int(os.environ["WORLD_SIZE"])

    def meet(self):
        self.accelerator.wait_for_everyone()

    def note(self, *what):
        with self.notes.open("a") as file:
            print(json.dumps(what), file=file)

    def on_first(self, work):
        self.meet()
        result = work() if self.rank == 0 else None
        self.meet()
        return result

    def new_fold(self):
        self.kept.append(self.model)  # Dropping a DDP model can deadlock in gloo's destructor, also with stock.
        self.accelerator.free_memory()
        model = Net()
        loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2, shuffle=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader)

    def train(self):
        losses = []
        for batch in self.loader:
            self.accelerator.backward(loss := self.model(batch)["loss"])
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def draw(self):
        return draws()

    @torch.no_grad()
    def evaluate(self):
        return [self.model(batch)["loss"].item() for batch in self.loader]

    # Saves.

    def next_folder(self, name="step"):
        self.count += 1
        self.saved.append(self.out / f"{name}-{self.count}")
        return self.saved[-1]

    def save(self):
        self.accelerator.save_state(self.next_folder())

    def save_on_rank_0(self):
        folder = self.next_folder("best")
        self.on_first(lambda: self.accelerator.save_state(folder))

    def save_in_a_thread(self):
        (thread := threading.Thread(target=self.save)).start()
        thread.join()

    def save_in_a_handler(self, then=list):
        signal.signal(signal.SIGUSR2, handler := lambda *_: (self.save(), then()))
        signal.raise_signal(signal.SIGUSR2)
        return signal.signal(signal.SIGUSR2, signal.SIG_DFL) is handler

    # What it does with them.

    def exists(self):
        self.meet()
        return os.path.exists(self.saved[-1] / self.weights)

    def read(self):
        self.meet()
        return sorted(tensors_in(self.saved[-1] / self.weights))

    def open_lazily(self):
        self.meet()
        with safe_open(str(self.saved[-1] / self.weights), "pt") as file:
            return file.get_tensor("layers.0.bias").tolist()

    def list(self):
        return self.on_first(lambda: sorted({self.weights, "optimizer.bin"}.intersection(os.listdir(self.saved[-1]))))

    def copy(self):
        self.on_first(lambda: shutil.copytree(self.out, self.out.with_name(f"backup-{self.count}"), dirs_exist_ok=True))

    def move(self):
        old = self.saved.pop()
        new = self.next_folder("moved")
        self.on_first(lambda: os.rename(old, new))

    def delete_older(self):
        older, self.saved = self.saved[:-1], self.saved[-1:]
        return self.on_first(
            lambda: [(shutil.rmtree(each), os.path.exists(self.saved[-1] / self.weights)) for each in older]
        )

    def shell(self):
        return self.on_first(lambda: subprocess.run(["test", "-s", self.saved[-1] / self.weights]).returncode)

    def fork(self):
        self.meet()
        (
            child := multiprocessing.get_context("fork").Process(target=sum_of, args=[self.saved[-1] / self.weights])
        ).start()
        child.join()
        return child.exitcode

    def pool(self):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            self.save()
            self.meet()
            return pool.apply(sum_of, [self.saved[-1] / self.weights])

    def load(self):
        self.save()
        self.meet()
        self.accelerator.load_state(self.saved[-1])
        return draws()

    def add(self):
        self.on_first(lambda: (self.saved[-1] / "mine.txt").write_text("mine"))

    def trainer(self, kind):
        output = self.out / "trainer"
        backend = "ddp" if self.accelerator.num_processes > 1 else "single"
        args = new_arguments(backend, output, max_steps=6, save_steps=2, save_total_limit=2, logging_steps=1)
        data, own = [{"x": row} for row in torch.randn(24, 4)], OnSave(kind, output)
        trainer_class = Reading if kind == "reading_subclass" else transformers.Trainer
        trainer = first = trainer_class(Net(), args, train_dataset=data, callbacks=[own])
        if kind == "copied":
            trainer = copy.copy(first)
            trainer.model = trainer.model_wrapped = Net()
        elif kind == "pickled":
            trainer = pickle.loads(pickle.dumps(copy.deepcopy(first)))
        elif kind == "sharing":
            trainer = trainer_class(Net(), args, train_dataset=data, callbacks=first.callback_handler.callbacks)
        self.kept += [first, trainer]
        trainer.train()
        trainer.save_model(str(self.out / "final"))
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        return losses, own.seen, [each.model.layers[0].bias.tolist() for each in (first, trainer)], draws()

    def end(self, how):
        def abruptly(end):
            if dist.is_initialized():
                dist.barrier()
            end()

        if how == "exit":
            sys.exit(3)
        elif how == "raise":
            raise RuntimeError("the script's own")
        elif how == "_exit":
            abruptly(lambda: os._exit(4))
        elif how == "kill":
            abruptly(lambda: os.kill(os.getpid(), signal.SIGKILL))
        elif how == "requeue":
            abruptly(lambda: os.system(f"kill -9 {os.getpid():d}"))
        elif how == "exec":
            abruptly(lambda: os.execv("/bin/sh", ["sh", "-c", "exit 5"]))
        elif how == "atexit":
            atexit.register(self.save)
        elif how == "late_thread":
            threading.Thread(target=lambda: (time.sleep(0.2), self.save())).start()
        elif how == "handler_exit":
            self.save_in_a_handler(then=lambda: abruptly(lambda: os._exit(6)))


class EngineScript(Script):
    """The same without an Accelerator. Each folder is a tag."""

    weights = "mp_rank_00_model_states.pt"

    def start(self):
        engines.start()

    def meet(self):
        dist.barrier()

    def new_fold(self):
        self.kept.append(self.model)
        model = Net()
        self.loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2, shuffle=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        config = jobs.deepspeed_config(2, bf16=False)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def train(self):
        losses = []
        for batch in self.loader:
            self.model.backward(loss := self.model(batch)["loss"])
            self.model.step()
            losses.append(loss.item())
        return losses

    def save(self):
        return self.model.save_checkpoint(self.out, self.next_folder().name, {"count": self.count})

    def open_lazily(self):
        return (self.out / "latest").read_text()

    def load(self):
        self.save()
        path, client_state = self.model.load_checkpoint(self.out)
        return os.path.relpath(path, self.out), sorted(client_state), client_state["count"], draws()
