"""A new format is one Reader and one line of registration, after which every command works on it."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import accel_ckpt
from accel_ckpt.errors import Kind, damaged
from accel_ckpt.formats import registry
from accel_ckpt.formats.reader import Reader
from accel_ckpt.formats.records import Record, Stored
from accel_ckpt.view import ModelView
from tests.support import files
from tests.support.command import command

WEIGHTS = {"first": np.arange(6, dtype="float32"), "second": np.linspace(-1, 1, 5, dtype="float32")}


def floats_in(file):
    if file.size() % 4:
        raise damaged(file, "ends inside a number", kind=Kind.CUT_SHORT)
    return Stored(Record(file, "floats", 0, file.size()), np.dtype("float32"))


class ToyFolder(Reader):
    """One file for each tensor. They end in .bin, and must not be taken for torch's."""

    PARTS = re.compile(r"(\w+)\.toy\.bin")

    def view(self, groups=None):
        matches = filter(None, map(self.PARTS.fullmatch, self.location.names()))
        return ModelView("toy", {match[1]: floats_in(self.location / match[0]) for match in matches})


class ToyFile(Reader):
    SUFFIXES = (".toy",)

    def view(self, groups=None):
        return ModelView("toy", {"first": floats_in(self.location)})


@pytest.fixture(params=[ToyFolder, ToyFile])
def toy(request, tmp_path):
    """The model's folder, one file in it, and its weights."""
    registry.READERS.insert(0, request.param)
    (folder := tmp_path / "run" / "step2").mkdir(parents=True)
    weights, ending = (WEIGHTS, ".toy.bin") if request.param is ToyFolder else ({"first": WEIGHTS["first"]}, ".toy")
    for name, values in weights.items():
        values.tofile(folder / f"{name}{ending}")
    yield folder, folder / f"first{ending}", weights
    registry.READERS.remove(request.param)


def assert_holds(file, weights):
    assert {name: values.tolist() for name, values in load_file(file).items()} == {
        name: values.tolist() for name, values in weights.items()
    }


def test_every_command_works_on_a_registered_format(toy, tmp_path):
    folder, file, weights = toy
    for source in (folder, file):
        (model,) = accel_ckpt.inspect(source).models
        assert (model.format, model.parameters) == ("toy", sum(values.size for values in weights.values()))
    report = accel_ckpt.verify(folder)
    assert (report.ok, report.bytes) == (True, sum(values.nbytes for values in weights.values()))
    assert accel_ckpt.open_checkpoint(folder).read("first").tolist() == weights["first"].tolist()

    accel_ckpt.convert(folder, tmp_path / "converted")
    assert_holds(tmp_path / "converted" / "model.safetensors", weights)
    assert accel_ckpt.diff(folder, tmp_path / "converted").equal
    save_file({**weights, "first": weights["first"] + 1}, tmp_path / "other.safetensors")
    assert [found.name for found in accel_ckpt.diff(folder, tmp_path / "other.safetensors").differences] == ["first"]

    accel_ckpt.copy(folder, tmp_path / "copied")
    assert files.tree(tmp_path / "copied") == files.tree(folder)
    standings = accel_ckpt.recover(folder, tmp_path / "recovered").tensors["model"]
    assert {name: found.standing for name, found in standings.items()} == dict.fromkeys(weights, "inferred")
    assert_holds(tmp_path / "recovered" / "model.safetensors", weights)


@pytest.mark.parametrize("toy", [ToyFolder], indirect=True)
def test_a_registered_folder_is_found_in_a_run(toy):
    folder, _, _ = toy
    assert [(entry.name, entry.state) for entry in accel_ckpt.ls(folder.parent)] == [("step2", "stock")]
    assert accel_ckpt.inspect(folder.parent).path == str(folder)


def test_damage_in_a_registered_format_is_reported_with_its_kind(toy, tmp_path):
    folder, file, _ = toy
    files.splice(file, 5, None)
    outcome = command("verify", folder, "--json")
    (problem,) = json.loads(outcome.out)["problems"]
    assert (outcome.status, problem["file"], problem["kind"]) == (1, str(file), "cut short")
    for write in (accel_ckpt.convert, accel_ckpt.copy, accel_ckpt.recover):
        with pytest.raises(accel_ckpt.CheckpointError, match="ends inside a number"):
            write(folder, tmp_path / "out")
