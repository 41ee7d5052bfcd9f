"""`convert`, `recover` and `copy` into a bucket or the Hub give what they give in a folder, whole or not at all."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint
from safetensors.torch import load_file, save_file

import accel_ckpt
from accel_ckpt import CheckpointError
from accel_ckpt.formats.records import records_of
from tests.faults.bucket_prunes import killed_at
from tests.support.command import command
from tests.support.files import DATA, tree
from tests.support.servers import hub_server, s3_requests, web_server

ZERO, OURS = DATA / "ds0.20.3-zero2-w3-frozen/checkpoint", DATA / "release-0.2/history/run/checkpoint-4"
REPORT = "accel_ckpt.recovery.json"
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # huggingface_hub's own call of httpx.


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CKPT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def objects(driver):
    def below(folder):
        prefix = f"{folder.removeprefix('s3://')}/"
        return {name.removeprefix(prefix): driver.cat_file(name) for name in driver.find(folder)}

    return below


@pytest.mark.parametrize(
    "words",
    [
        ["convert", ZERO, "--max-shard-size", "2KB"],
        pytest.param(["convert", ZERO, "--to", "universal"], marks=pytest.mark.wider),
        pytest.param(["convert", OURS, "--model", "model", "--dtype", "float16"], marks=pytest.mark.wider),
        ["copy", OURS],
    ],
    ids=["shards", "universal", "ours", "copy"],
)
def test_a_bucket_and_the_hub_get_what_a_folder_gets(tmp_path, bucket, objects, words):
    with hub_server() as hub:
        for target in (tmp_path / "out", f"{bucket}/out", "hf://o/new"):
            assert command(*words[:2], target, *words[2:]).status == 0
        assert objects(f"{bucket}/out") == tree(tmp_path / "out")
        on_the_hub = tree(hub.files_of("o/new"))
        assert on_the_hub.pop(".gitattributes") and on_the_hub == tree(tmp_path / "out")
        assert hub.repositories["o/new"].private
        assert sum("/commit/" in path for path in hub.api_requests) == 1
    assert not list((tmp_path / "cache/scratch").iterdir())


@pytest.mark.parametrize("source", [ZERO, OURS], ids=["stock", "ours"])
def test_recover_writes_to_a_bucket(tmp_path, bucket, objects, source):
    broken = shutil.copytree(source, tmp_path / "broken")
    file = max([*broken.rglob("*optim_states.pt"), *broken.glob("optimizer.bin")])
    file.write_bytes(file.read_bytes()[:-200])
    local, remote = (accel_ckpt.recover(broken, target) for target in (tmp_path / "out", f"{bucket}/out"))
    assert (remote.is_whole, remote.tensors) == (local.is_whole, local.tensors)
    there, here = objects(f"{bucket}/out"), tree(tmp_path / "out")
    assert there.keys() == here.keys()
    assert {name for name in here if there[name] != here[name]} <= {REPORT, "accel_ckpt.json"}
    assert accel_ckpt.verify(f"{bucket}/out").ok == accel_ckpt.verify(tmp_path / "out").ok
    assert "is not empty" in command("recover", broken, f"{bucket}/out").err


def test_a_model_goes_up_in_parts_of_one_size(tmp_path, bucket, driver):
    save_file(weights := {"a": torch.randn(3 << 20), "b": torch.arange(5)}, tmp_path / "model.safetensors")
    with s3_requests() as seen:
        accel_ckpt.convert(tmp_path / "model.safetensors", f"{bucket}/out")
    assert seen.count(("upload_part", "out/model.safetensors")) == 3
    where = {"Bucket": bucket.removeprefix("s3://"), "Key": "out/model.safetensors"}
    assert [driver.call_s3("head_object", **where, PartNumber=n)["ContentLength"] for n in (1, 2)] == [5 << 20] * 2
    driver.get_file(f"{bucket}/out/model.safetensors", tmp_path / "back")
    torch.testing.assert_close(load_file(tmp_path / "back"), weights, rtol=0, atol=0)


def test_a_failure_leaves_the_place_as_it_was_and_force_replaces_only_the_output(tmp_path, bucket, driver, objects):
    bad, out = shutil.copytree(ZERO, tmp_path / "bad"), f"{bucket}/out"
    accel_ckpt.convert(ZERO, tmp_path / "good")
    masters = accel_ckpt.open_checkpoint(ZERO).tensors()
    record = max(records_of(masters.values()), key=lambda record: record.size)
    content = bytearray((file := bad / str(record.file).removeprefix(f"{ZERO}/")).read_bytes())
    content[record.offset] ^= 1
    file.write_bytes(content)
    with hub_server() as hub:
        for target in (out, "hf://o/new"):
            assert "checksum" in command("convert", bad, target).err
        assert (objects(out), hub.repositories) == ({}, {})
    accel_ckpt.convert(ZERO, out, max_shard_size="2KB")
    driver.pipe(f"{out}/notes.txt", b"mine")
    before = objects(out)
    assert "Pass --force" in command("convert", ZERO, out).err
    assert "checksum" in command("convert", bad, out, "--force").err
    assert objects(out) == before
    accel_ckpt.convert(ZERO, out, force=True)
    assert objects(out) == tree(tmp_path / "good") | {"notes.txt": b"mine"}


@pytest.mark.wider
@pytest.mark.parametrize("case", ["new", "replacing", "copy"])
def test_a_kill_at_any_request_leaves_an_output_that_is_whole_or_refused(tmp_path, bucket, driver, objects, case):
    for name, value in (("old", 1.0), ("new", 2.0)):
        (tmp_path / name).mkdir()
        save_file({key: torch.full((9,), value) for key in "ab"}, tmp_path / name / "model.safetensors")
    source = DATA / "release-0.2/stock/run/checkpoint-1" if case == "copy" else tmp_path / "new"

    def write(target):
        if case == "copy":
            return accel_ckpt.copy(source, target)
        return accel_ckpt.convert(source, target, max_shard_size=40, force=True)

    write(tmp_path / "whole")
    accel_ckpt.convert(tmp_path / "old", tmp_path / "earlier", max_shard_size=40)
    whole, earlier = tree(tmp_path / "whole"), tree(tmp_path / "earlier") if case == "replacing" else {}
    for index in range(100):
        out = f"{bucket}/{index}"
        driver.pipe({f"{out}/{name}": content for name, content in earlier.items()})
        if killed_at(index, tmp_path / "log", lambda: write(out)):  # noqa: B023
            break
        left = {name: content for name, content in objects(out).items() if not name.startswith(".")}
        if left not in (whole, earlier):
            with pytest.raises(CheckpointError, match="is incomplete"):
                accel_ckpt.convert(out, tmp_path / "refused")
        if not (case == "copy" and left == whole):
            write(out)
            assert objects(out) == whole
    assert 8 < index < 99


def test_of_two_commands_that_write_one_folder_the_later_one_counts(tmp_path, bucket, objects):
    def meanwhile(method, key):
        if method == "put_object" and "/placed/" in key and not (tmp_path / "later").exists():
            for target in (tmp_path / "later", f"{bucket}/out"):
                accel_ckpt.convert(ZERO, target, dtype="float16")

    with s3_requests(meanwhile), pytest.raises(CheckpointError, match="Another command has begun"):
        accel_ckpt.convert(ZERO, f"{bucket}/out")
    assert objects(f"{bucket}/out") == tree(tmp_path / "later")


def test_the_hub_keeps_a_repositorys_visibility_and_files_and_says_what_it_refuses(tmp_path):
    accel_ckpt.convert(ZERO, tmp_path / "shards", max_shard_size="2KB")
    (tmp_path / "shards/LICENSE").write_text("mine")
    with hub_server(tmp_path / "shards") as hub:
        assert "Pass --force" in command("convert", ZERO, "hf://o/m").err
        assert "is not empty" in command("copy", OURS, "hf://o/m").err
        accel_ckpt.convert(ZERO, "hf://o/m", force=True)
        assert set(tree(hub.files_of("o/m"))) == {".gitattributes", "LICENSE", "model.safetensors"}
        assert not hub.repositories["o/m"].private
        accel_ckpt.copy(OURS, "hf://o/m@exp%2Fv2/step-4")
        assert tree(hub.files_of("o/m", "exp/v2") / "step-4").keys() == tree(OURS).keys()
        assert accel_ckpt.verify("hf://o/m@exp%2Fv2/step-4").ok
        hub.create("o/ignoring", ignored=("config.json", "optimizer.bin"))
        assert "left optimizer.bin out" in command("copy", OURS, "hf://o/ignoring").err
        hub.fault = lambda name, span: 403 if name == "/api/repos/create" else None
        assert "Check your credentials" in command("convert", ZERO, "hf://o/denied").err


def test_a_place_that_cannot_be_written_says_why(tmp_path, bucket):
    assert "Create the bucket first" in command("convert", ZERO, "s3://no-such-bucket/out").err
    assert "Cannot use s3://no spaces" in command("convert", ZERO, "s3://no spaces/out").err
    with web_server(tmp_path) as server:
        assert "can only be read" in command("convert", ZERO, f"{server.url}/out").err
    accel_ckpt.copy(OURS, f"{bucket}/step")
    replacing = command("convert", f"{bucket}/step", f"{bucket}/step", "--model", "model", "--force")
    assert "would replace the checkpoint's own" in replacing.err
    assert "lies in the checkpoint" in command("recover", f"{bucket}/step", f"{bucket}/step/rescued").err


def test_a_second_slash_after_the_buckets_name_changes_nothing(bucket):
    accel_ckpt.copy(OURS, f"{bucket}//run/checkpoint-4")
    for run in (f"{bucket}//run", f"{bucket}/run"):
        assert [entry.path for entry in accel_ckpt.ls(run)] == [f"{bucket}/run/checkpoint-4"]


@pytest.mark.parametrize("write", [accel_ckpt.copy, accel_ckpt.recover])
@pytest.mark.parametrize("kind", ["shards", "DCP"])
def test_the_weights_arrive_before_their_index_and_config(tmp_path, bucket, write, kind):
    source = tmp_path / "checkpoint"
    shutil.copytree(OURS, source, ignore=shutil.ignore_patterns("accel_ckpt.*", "*model*", "run_state", "unsharded"))
    if kind == "shards":
        accel_ckpt.convert(ZERO, source, max_shard_size="2KB", force=True)
    else:
        torch.distributed.checkpoint.save(
            {"model": {"a": torch.ones(3)}}, checkpoint_id=source / "pytorch_model_fsdp_0"
        )
    (source / "config.json").write_text("{}")
    with s3_requests() as seen:
        write(source, f"{bucket}/out")
    order = [key for method, key in seen if method in ("put_object", "copy_object") and "/.accel_ckpt." not in key]
    weights = [n for n, key in enumerate(order) if key.endswith((".safetensors", ".distcp"))]
    pointers = [n for n, key in enumerate(order) if key.endswith(("/config.json", ".index.json", "/.metadata"))]
    assert len(pointers) == 2 and max(weights) < min(pointers)


def test_a_copy_takes_deep_folders_along_and_passes_over_a_loop_of_links(tmp_path, bucket, objects):
    source = shutil.copytree(OURS, tmp_path / "checkpoint")
    (deep := source / "0/1/2/3/4/5/6/7/8/9").mkdir(parents=True)
    (deep / "notes.txt").write_text("mine")
    with hub_server() as hub:
        for target in (tmp_path / "out", f"{bucket}/out", "hf://o/new"):
            accel_ckpt.copy(source, target)
        assert tree(tmp_path / "out").keys() == objects(f"{bucket}/out").keys() == tree(source).keys()
        assert tree(hub.files_of("o/new")).keys() >= tree(source).keys()
    (deep / "again").symlink_to(deep)
    accel_ckpt.copy(source, tmp_path / "looped")
    assert tree(tmp_path / "looped") == tree(tmp_path / "out")


@pytest.mark.parametrize(
    "run",
    ["team::run", pytest.param("::", marks=pytest.mark.wider), pytest.param("a::s3/b::1", marks=pytest.mark.wider)],
)
def test_a_key_may_have_two_colons(bucket, objects, run):
    accel_ckpt.copy(OURS, folder := f"{bucket}/{run}/checkpoint-4")
    assert objects(folder).keys() == tree(OURS).keys()
    assert [entry.path for entry in accel_ckpt.ls(f"{bucket}/{run}")] == [folder]
    assert accel_ckpt.verify(folder).ok
