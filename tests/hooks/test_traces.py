"""What we hook is what docs/reference.md lists, and it is given back."""

import ast
import copy
import faulthandler
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointManager
from tests.support.jobs import Job
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.trainers import On, new_trainer

PACKAGE = Path(accel_ckpt.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
LISTED = set(re.findall(r"`([\w.]+)`", PAGE.partition("## What accel_ckpt hooks")[2].partition("\n## ")[0]))


def state_of_process():
    """By the name that the docs would give it: each function of a module or of its classes, and each global hook."""
    found = {f"signal {number.name}": signal.getsignal(number) for number in signal.Signals}
    found["torch register_optimizer_step_pre_hook"] = len(_global_optimizer_pre_hooks)
    found["torch register_optimizer_step_post_hook"] = len(_global_optimizer_post_hooks)
    found["sys sys.setprofile"] = sys.getprofile()
    for name, module in list(sys.modules.items()):
        is_watched = name.partition(".")[0] in (*sys.stdlib_module_names, "accelerate", "safetensors", "transformers")
        if isinstance(module, ModuleType) and (is_watched or name.startswith("torch.distributed")):
            for attribute, value in list(vars(module).items()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    found |= {f"{name} {attribute}.{n}": v for n, v in vars(value).items() if callable(v)}
                if callable(value):
                    found[f"{name} {attribute}"] = value
    return found


def changed_since(before):
    now = state_of_process()
    return {name for name in before if name in now and now[name] is not before[name] and now[name] != before[name]}


def hooks_of_a_manager(root):
    job = Job("ddp")
    job.train(1)
    job.accelerator.save_state(root / "stock")
    loader = torch.utils.data.DataLoader(range(4), num_workers=1)
    before = state_of_process()
    with CheckpointManager(job.accelerator, root / "run", background="overlap") as manager:
        manager.batches(loader)
        manager.save_state()
        during = changed_since(before)
    assert (loader.worker_init_fn, loader.multiprocessing_context) == (None, None)
    after_closing = changed_since(before)
    manager = CheckpointManager(job.accelerator, root / "run", background=True, every_steps=1)
    job.train(1)
    manager.save_if_due()
    manager.wait()
    del manager
    gc.collect()
    return during, after_closing | changed_since(before)


def hooks_of_a_callback(root):
    new_trainer("ddp", root / "stock", callback=None, max_steps=4).train()
    before, during = state_of_process(), set()
    look = On(on_save=lambda *_: during.update(changed_since(before)))
    trainer = new_trainer("ddp", root / "run", callback={"background": True}, others=[look], max_steps=6)
    attributes = set(vars(trainer))
    trainer.train()
    assert not [name for name in vars(trainer).keys() - attributes if hasattr(type(trainer), name)]
    model = trainer.model_wrapped  # Dropping it can deadlock in gloo's destructor, also with stock.
    del trainer
    gc.collect()
    assert model
    return during, changed_since(before)


def hooks_of_install(_):
    before = state_of_process()
    accel_ckpt.install()
    return changed_since(before), set()


def test_the_docs_list_every_hook_and_none_is_left(tmp_path):
    hooked = set()
    for job in (hooks_of_a_manager, hooks_of_a_callback, hooks_of_install):
        during, after = run_ranks(job, 2, tmp_path / job.__name__)[0]
        assert not after
        hooked |= during
    modules = {name.split()[0].partition(".")[0] for name in hooked if not name.startswith(("signal SIG", "sys sys."))}
    assert modules.isdisjoint(sys.stdlib_module_names)
    assert {name.split()[1] for name in hooked} <= LISTED
    assert {"SIGTERM", "Trainer.train", "Accelerator.save_state", "safe_open"} <= {name.split()[1] for name in hooked}


CHANGES_THE_PROCESS = re.compile(
    r"signal\.(signal|set_wakeup_fd|pthread_sigmask)|atexit\.\w+|os\.(register_at_fork|_exit)|threading\._register_atexit"
    r"|sys\.(addaudithook|setprofile|settrace|meta_path|excepthook)"
)
READS_THE_STACK = re.compile(r"sys\.(_getframe|_current_frames)|inspect\.(currentframe|stack)|traceback\.\w+_stack")
OWN_PROCESSES = ("cli/", "checkup/", "usage.py", "launch/run.py", "launch/relay.py", "launch/startup/")


def test_only_the_hooks_change_the_process_and_little_reads_the_stack():
    changing, reading = set(), set()
    for file in PACKAGE.rglob("*.py"):
        name = str(file.relative_to(PACKAGE))
        used = {ast.unparse(node) for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)}
        reading |= {name for each in used if READS_THE_STACK.fullmatch(each)}
        if not name.startswith(OWN_PROCESSES):
            changing |= {(name, each) for each in used if CHANGES_THE_PROCESS.fullmatch(each)}
    assert not [(name, call) for name, call in changing if not name.startswith("hooks/")]
    calls = {call for _, call in changing}
    assert {"sys.addaudithook", "sys.setprofile", "os.register_at_fork", "sys.meta_path"} <= LISTED & calls
    # Two messages, and a last look that can only spare a job which `--restarts` would take to hang.
    assert reading == {"training/cluster/watchdog.py", "rehearsal/inside/variables.py", "launch/pulse.py"}


IMPORTS = """
import atexit, os, pkgutil, signal, sys, threading, accelerate, transformers.trainer, torch.distributed.checkpoint
from torch.optim.optimizer import _global_optimizer_pre_hooks

def refuse(stock):
    def call(*given, **named):
        assert not sys._getframe(1).f_globals["__name__"].startswith("accel_ckpt"), stock
        return stock(*given, **named)
    return call

for owner, name in [(atexit, "register"), (os, "register_at_fork"), (signal, "signal"), (sys, "addaudithook"),
                    (threading, "_register_atexit"), (threading.Thread, "start")]:
    setattr(owner, name, refuse(getattr(owner, name)))
methods = dict(vars(transformers.Trainer)), dict(vars(accelerate.Accelerator))
import accel_ckpt
for name in accel_ckpt.__all__:
    getattr(accel_ckpt, name)
assert not _global_optimizer_pre_hooks and methods == (vars(transformers.Trainer), vars(accelerate.Accelerator))
"""


def test_importing_installs_nothing():
    done = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def freed_after(how, root, options):
    accel_ckpt.install(**options)
    if how == "trainer":
        trainer = new_trainer("single", root, callback=None, max_steps=6)
        callbacks = trainer.callback_handler.callbacks  # The next fold's Trainer may get them.
        trainer.train()
        watched = [weakref.ref(trainer.model), weakref.ref(trainer.optimizer.optimizer)]
        del trainer
        assert callbacks
    else:
        job = Job("single")
        accelerator = job.accelerator
        saver = CheckpointManager(accelerator, root, every_steps=1, **options) if how == "manager" else accelerator
        job.train(1)
        saver.save_if_due() if how == "manager" else saver.save_state(root)
        watched = [weakref.ref(job.module), weakref.ref(job.optimizer.optimizer)]
        del job
        if how == "dropped":
            accelerator.end_training()
            watched.append(weakref.ref(accelerator))
            del accelerator, saver
        else:
            accelerator.free_memory()
    gc.collect()
    return [each() is None for each in watched]


@pytest.mark.parametrize("how", ["script", "manager", "dropped", "trainer"])
@pytest.mark.parametrize("background", [False, "overlap"])
def test_models_are_freed(tmp_path, how, background):
    options = {"background": background, "mirror": tmp_path / "mirror"}
    assert all(run_ranks(freed_after, 1, how, tmp_path / "run", options)[0])


def with_ignored_signals(root, frontend):
    def strike(*_):
        for number in (signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getpid(), number)
        assert subprocess.run(["sh", "-c", "kill $$"]).returncode == 0

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if frontend == "callback":
        new_trainer("single", root, others=[On(on_step_end=strike)], max_steps=3, save_strategy="no").train()
    else:
        with CheckpointManager((job := Job("single")).accelerator, root) as manager:
            job.train(1)
            strike()
            manager.save_if_due()
    return [path.name for path in root.glob("checkpoint*")], signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize("frontend", ["manager", "callback"])
def test_an_ignored_signal_stays_ignored(tmp_path, frontend):
    assert run_ranks(with_ignored_signals, 1, tmp_path, frontend) == [([], signal.SIG_IGN)]


def with_handlers_in_c(root):
    with (root / "stacks").open("w") as file:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            faulthandler.register(number, file, all_threads=False)
        with CheckpointManager(Job("single").accelerator, root):
            signal.raise_signal(signal.SIGUSR1)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.raise_signal(number)
    return (root / "stacks").read_text().count("in with_handlers_in_c")


def test_a_handler_that_python_does_not_know_of_is_kept(tmp_path):
    assert run_ranks(with_handlers_in_c, 1, tmp_path) == [3]


def terminated_after_a_drop(root):
    managers = [CheckpointManager(Job("single").accelerator, root).__enter__()]
    (thread := threading.Thread(target=lambda: (managers.clear(), gc.collect()))).start()
    thread.join()
    signal.raise_signal(signal.SIGTERM)


def test_a_manager_that_another_thread_has_dropped_keeps_no_signal(tmp_path):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(terminated_after_a_drop, 1, tmp_path)
    assert failure.value.exit_codes == [-signal.SIGTERM]


class Copying:
    """At a step's end it copies the Trainer that is at work."""

    trainer, copies = None, ()

    @staticmethod
    def at(state, _):
        if state.global_step == 2 and not Copying.copies:
            Copying.copies = [copy.deepcopy(Copying.trainer)]


def copies_train_their_own(root):
    callback = CheckpointCallback(keep_last=1)
    first = new_trainer("single", root / "first", callback=None, others=[On(on_step_end=Copying.at)], max_steps=4)
    del first.callback_handler.callbacks[1]  # It is a closure, which stock cannot pickle either.
    first.add_callback(callback)
    Copying.trainer = first
    pickled = pickle.loads(pickle.dumps(first))
    first.train()
    shallow = copy.copy(first)
    second = new_trainer("single", root / "shared", callback=None, others=[callback], max_steps=4)
    for name, trainer in {"deep": Copying.copies[0], "pickled": pickled, "shallow": shallow, "shared": second}.items():
        trainer.args = copy.copy(trainer.args)
        trainer.args.output_dir, trainer.optimizer, trainer.lr_scheduler = str(root / name), None, None
        trainer.train()
    return {folder.name: [(each.name, each.state) for each in accel_ckpt.ls(folder)] for folder in root.iterdir()}


def test_trainers_can_be_copied_at_any_time_and_share_a_callback(tmp_path):
    [runs] = run_ranks(copies_train_their_own, 1, tmp_path)
    assert runs == {name: [("checkpoint-4", "complete")] for name in ("first", "deep", "pickled", "shallow", "shared")}
