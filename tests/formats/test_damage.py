"""Each kind of damage has its own message, and no input ends in a traceback."""

import json
import os
import pickle
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_ckpt
from accel_ckpt import CheckpointError
from tests.support import files
from tests.support.command import command
from tests.support.files import DATA, splice

SAMPLE = "ds0.14.5-zero3-w3-two-groups-frozen"


def masters_at(file):
    return files.records(file)[-2][0]


def edit(file, change):
    state = torch.load(file, weights_only=False)
    change(state["optimizer_state_dict"])
    torch.save(state, file)


HARMS = {
    "is cut short: it ends after": files.cut_short,
    "is cut short: it ends after 10 bytes": lambda f: splice(f, 10, None),
    "has lost 300 bytes in the middle": lambda f: splice(f, 3000, 3300),
    "has lost 40 bytes at its start": lambda f: splice(f, 0, 40),
    "has 7 bytes added in the middle": lambda f: splice(f, 3000, 3000, b"retried"),
    "has 17 bytes added in front of the archive": lambda f: splice(f, 0, 0, b"HTTP/1.1 200 OK\r\n"),
    "has 2 bytes added after the end": lambda f: f.write_bytes(f.read_bytes() + b"\r\n"),
    "is zeroed: all": lambda f: f.write_bytes(bytes(f.stat().st_size)),
    "is zeroed at its start": lambda f: splice(f, 0, 512, bytes(512)),
    "zeroed at its end": lambda f: splice(f, f.stat().st_size - 2000, None, bytes(2000)),
    "zero bytes suggests that a part was zeroed": lambda f: splice(f, masters_at(f), masters_at(f) + 512, bytes(512)),
    "bits were flipped or overwritten": lambda f: files.flip_bit(f, masters_at(f)),
    "is empty": lambda f: f.write_bytes(b""),
    "is a web page": lambda f: f.write_text("\n<!DOCTYPE html><html>Sign in</html>"),
    "is a git-lfs pointer": lambda f: f.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    ),
    "is missing": lambda f: f.unlink(),
    "is from step 2, but other ranks' files are from step 3": lambda f: edit(
        f, lambda state: state["optimizer_state_dict"]["state"][0]["step"].sub_(1)
    ),
}


@pytest.mark.parametrize("cause", HARMS)
@pytest.mark.parametrize("rank", [0, 2])
def test_verify_and_convert_name_the_file_and_the_cause(tmp_path, cause, rank):
    source = files.sample(SAMPLE, tmp_path)
    victim = files.shard(source, rank)
    HARMS[cause](victim)
    (problem,) = accel_ckpt.verify(source).problems
    assert (problem.file, cause in problem.cause) == (str(victim), True)
    outcome = command("convert", source, tmp_path / "out")
    assert (outcome.status, outcome.err.partition("\n`accel-ckpt verify`")[0]) == (1, str(problem))
    assert [path.name for path in tmp_path.iterdir()] == ["sample"]


def test_verify_reports_every_bad_file_at_once(tmp_path):
    source = files.sample("ds0.16.4-zero3-w8", tmp_path)
    victims = [files.shard(source, 0, "model"), files.shard(source, 3), files.shard(source, 7)]
    files.cut_short(victims[0]), files.flip_bit(victims[1]), victims[2].unlink()
    outcome = command("verify", source, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["ok"]) == (1, False)
    assert {problem["file"] for problem in report["problems"]} == set(map(str, victims))
    assert "There is no manifest" in report["notes"][-2]
    assert "accel-ckpt recover" in report["notes"][-1]


def test_nan_in_the_weights_is_traced_to_its_rank(tmp_path):
    source = files.sample(SAMPLE, tmp_path)
    edit(files.shard(source, 1), lambda state: state["fp32_flat_groups"][0].data[:1].fill_(torch.inf))
    (problem,) = accel_ckpt.verify(source).problems
    assert (problem.file, problem.cause) == (str(files.shard(source, 1)), "holds NaN or Inf in embed.weight")
    assert str(problem) in accel_ckpt.convert(source, tmp_path / "out").notes


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        ("__1_0.distcp", files.cut_short, "is cut short"),
        ("__1_0.distcp", lambda f: files.flip_bit(f, f.read_bytes().index(b"data/0") + 100), "fails its checksum"),
        ("__0_0.distcp", os.unlink, "is missing"),
        (".metadata", os.unlink, "`*` does not copy dotfiles"),
        (".metadata", files.cut_short, "pickle"),
    ],
)
def test_damaged_dcp(tmp_path, name, harm, cause):
    source = files.sample("dcp-torch-w2/step2", tmp_path)
    harm(source / name)
    (problem,) = accel_ckpt.verify(source).problems
    assert (problem.file, cause in str(problem)) == (str(source / name), True)
    assert command("convert", source, tmp_path / "out").err.startswith(f"{problem}\n")


def test_damaged_safetensors(tmp_path):
    file = shutil.copy(DATA / SAMPLE / "weights.safetensors", tmp_path / "model.safetensors")
    assert "which have no checksum" in command("verify", tmp_path).out
    files.cut_short(file)
    assert "model.safetensors is cut short: 5.1 kB of 10.3 kB" in command("verify", tmp_path).out


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_executed_and_names_stay_text(tmp_path):
    torch.save({"\x1b[31m[bold]w\n": torch.ones(2), "x": Payload(tmp_path / "ran")}, tmp_path / "a.pt")
    torch.save({"v": torch.ones(2)}, tmp_path / "b.pt")
    outcome = command("diff", tmp_path / "a.pt", tmp_path / "b.pt")
    assert "\\x1b[31m[bold]w\\n  -       only in the first" in outcome.out
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    assert command("verify", tmp_path / "dcp").status == 1
    assert not (tmp_path / "ran").exists()


def archive_with(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)


@pytest.mark.parametrize(
    ("write", "claim"),
    [
        (lambda f: archive_with(f, b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little")), "bytes of metadata"),
        (lambda f: torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, f), "elements in an expanded tensor"),
        (lambda f: f.write_bytes((1 << 40).to_bytes(8, "little") + b'{"a":1}'), "bytes of header"),
    ],
)
def test_claims_past_a_limit_are_refused(tmp_path, write, claim):
    write(tmp_path / "weights")
    outcome = command("convert", tmp_path / "weights", tmp_path / "out")
    assert (outcome.status, f"{claim}, past the limit" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    "pickled",
    [b"})" + b"\x85" * 100_000 + b"Ns", b"})" + b"2\x86" * 60 + b"Ns", b"]" * 5000 + b"a" * 4999],
    ids=["deep key", "key of shared tuples", "deep list"],
)
def test_no_nesting_exhausts_the_reader(tmp_path, pickled):
    archive_with(tmp_path / "weights", b"\x80\x02" + pickled + b".")
    outcome = command("convert", tmp_path / "weights", tmp_path / "out")
    assert (outcome.status, "holds no state dict" in outcome.err) == (1, True)


@pytest.mark.parametrize("path", ["../secret.safetensors", "/etc/passwd"])
def test_a_path_that_leaves_the_folder_is_refused(tmp_path, path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "secret.safetensors")
    folder = files.sample("dcp-torch-w2/step2", tmp_path)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": path}}))
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = path
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    for source in (folder, folder / "model.safetensors.index.json"):
        assert "names a file outside its folder" in command("convert", source, tmp_path / "out").err


def mutations():
    return st.lists(
        st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 1, 9]), st.binary(max_size=2)), min_size=1, max_size=3
    )


def mutate(content, changes):
    for where, removed, added in changes:
        at = int(where * len(content))
        content = content[:at] + added + content[at + removed :]
    return content


@settings(max_examples=150)
@given(st.integers(0, 5), mutations())
def test_random_damage_is_refused_or_harmless(tmp_path_factory, which, changes):
    folder = tmp_path_factory.mktemp("fuzz")
    source = files.sample(SAMPLE, folder)
    victim = sorted(source.rglob("*.pt"))[which]
    victim.write_bytes(mutate(victim.read_bytes(), changes))
    report = accel_ckpt.verify(source)
    try:
        accel_ckpt.convert(source, folder / "out", dtype="float32")
    except CheckpointError:
        assert not report.ok
    else:
        assert accel_ckpt.diff(folder / "out", DATA / SAMPLE / "checkpoint").equal


def rewrite_pickle(file, change):
    """Gives the changed pickle a valid CRC, so that it reaches the readers behind the archive's checks."""
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, change(content) if name.endswith("data.pkl") else content)


@pytest.mark.wider
@settings(max_examples=150)
@given(st.sampled_from(["model", "optim", "dcp"]), mutations())
def test_malformed_metadata_ends_in_no_traceback(tmp_path_factory, kind, changes):
    folder = tmp_path_factory.mktemp("fuzz")
    source = files.sample("dcp-torch-w2/step2" if kind == "dcp" else SAMPLE, folder)
    if kind == "dcp":
        (source / ".metadata").write_bytes(mutate((source / ".metadata").read_bytes(), changes))
    else:
        rewrite_pickle(files.shard(source, 0, kind), lambda content: mutate(content, changes))
    for arguments in (["inspect", source], ["convert", source, folder / "out"]):
        assert command(*arguments).status in (0, 1, 2)
