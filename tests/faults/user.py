"""Someone who works in a run's folder, and remembers each byte that is theirs. It imports nothing of the library."""

import json
import os
import shutil
import string
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"


def files_in(folder):
    found = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [type(folder)(file) for file in sorted(found) if not os.path.islink(file)]


class User:
    def __init__(self, random, root):
        self.random, self.root, self.elsewhere = random, root, root.with_name("elsewhere")
        self.elsewhere.mkdir()
        self.bytes = {}
        """By path: what the user wrote, or a stock job."""
        self._of_stock, self._modes, self._count = set(), {}, 0

    def checkpoints(self):
        """Those that can be worked on: no link, and none that a job or a crash has in hand."""
        folders = (path for path in sorted(self.root.glob("checkpoint-*")) if path.name[11:].isdecimal())
        plain = (path for path in folders if not path.is_symlink() and path not in self._modes)
        return [path for path in plain if (path / WEIGHTS).is_file() and not list(path.glob(".accel_ckpt*"))]

    def act(self, folder, actions=None):
        actions = actions or [*[self.add, self.edit, self.export] * 2, *self._on_folders()]
        (action := self.random.choice(actions))(folder)
        return action.__name__

    def _on_folders(self):
        return [self.rename, self.copy, self.link, self.move, self.move_model, self.split, self.strip, self.protect]

    def _new_name(self):
        self._count += 1
        return "mine_" + "".join(string.ascii_lowercase[int(digit)] for digit in str(self._count))

    def _claim(self, *files):
        self.bytes |= {file: file.read_bytes() for file in files}
        self._of_stock.difference_update(files)

    def _moved(self, source, target):
        self.forget(source, lambda _: True)
        self._claim(*files_in(target))

    def forget(self, folder, is_meant):
        """Before a write that is entitled to replace or to remove these files."""
        for file in [file for file in self.bytes if file.is_relative_to(folder) and is_meant(file)]:
            del self.bytes[file]

    def before_a_save_to(self, folder):
        """As with stock, it replaces the files that have a save's names."""
        for place in {folder, folder.resolve()}:
            self.forget(place, lambda file: not file.name.startswith("mine_"))

    def note_stock_save(self, folder):
        self._claim(*(files := [file for file in files_in(folder.resolve()) if file.parent == folder.resolve()]))
        self._of_stock.update(files)

    def before_a_prune_of(self, folder):
        """A stock checkpoint has no list of its files, so `prune` goes by their names."""
        self.forget(folder, lambda file: not file.name.startswith("mine_"))

    # What people do.

    def add(self, folder):
        (file := folder / f"{self._new_name()}.txt").write_text(f"note {self._count}")
        self._claim(file)

    def edit(self, folder):
        if (file := folder / "trainer_state.json").is_file():
            file.write_text(json.dumps(json.loads(file.read_text()) | {"trial_name": self._new_name()}))
            self._claim(file)

    def export(self, folder):
        """The same weights again, or those of an average."""
        tensors = {"tag": torch.full([2], -7.0), "health": torch.zeros(2)}
        if (folder / WEIGHTS).is_file() and self.random.random() < 0.6:
            tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        save_file(tensors, folder / WEIGHTS, {"format": "pt", "by": self._new_name()})
        self._claim(folder / WEIGHTS)

    def split(self, folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        if (folder / "accel_ckpt.json").exists() and not (folder / f"{WEIGHTS}.index.json").exists():
            self.forget(folder / WEIGHTS, lambda _: True)
            (folder / WEIGHTS).unlink()
            shards = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(tensors, 1)}
            for name, shard in shards.items():
                save_file({name: tensors[name]}, folder / shard, {"format": "pt"})
            (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
            self._claim(folder / f"{WEIGHTS}.index.json", *(folder / shard for shard in shards.values()))

    def strip(self, folder):
        for file in folder.glob(self.random.choice(["optimizer.*", "optimizer.*", WEIGHTS, "training_args.bin"])):
            self.forget(file, lambda _: True)
            file.unlink()

    def rename(self, folder):
        name = self.random.choice([f"{folder.name}.{self._new_name()}", self._new_name()])
        self._moved(folder, folder.rename(self.root / name))

    def copy(self, folder):
        function = self.random.choice([shutil.copy, shutil.copy2])
        target = shutil.copytree(folder, self.root / self._new_name(), symlinks=True, copy_function=function)
        self._claim(*files_in(target))

    def link(self, folder):
        (self.root / self._new_name()).symlink_to(folder.name)

    def move(self, folder):
        """To another disk, leaving a link."""
        self._moved(folder, target := folder.rename(self.elsewhere / self._new_name()))
        folder.symlink_to(target)

    def move_model(self, folder):
        if (model := folder / "unsharded/model").is_dir() and not model.is_symlink():
            self._moved(model, target := model.rename(self.elsewhere / self._new_name()))
            model.symlink_to(target)

    def protect(self, folder):
        self._claim(*files_in(folder))
        self._modes[folder] = self.random.choice([0o555, 0o555, 0])
        folder.chmod(self._modes[folder])

    def is_protected(self, folder):
        return folder.resolve() in self._modes

    def unprotect(self):
        for folder in self._modes:
            self.forget(folder, lambda file: not file.name.startswith("mine_"))
            folder.chmod(0o755)
        self._modes.clear()

    @contextmanager
    def looking_everywhere(self):
        for folder in self._modes:
            folder.chmod(0o555)
        try:
            yield
        finally:
            for folder, mode in self._modes.items():
                folder.chmod(mode)

    def check(self):
        """A resume may have set a file's folder aside."""
        with self.looking_everywhere():
            for file, content in list(self.bytes.items()):
                if file.is_file() and file.read_bytes() == content:
                    continue
                aside = (other for other in files_in(self.root / "damaged") if other.name == file.name)
                found = [other for other in aside if other.read_bytes() == content and other not in self.bytes]
                assert found, f"{file} is lost"
                self.bytes[found[0]] = self.bytes.pop(file)
