"""What servers may do by their standards, and what must not leak: bytes, disk space and passwords."""

import email.utils
import os
import time
from collections import Counter
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote import base, transfer
from accel_ckpt.store.remote import location as remote
from accel_ckpt.store.remote.addresses import local_path, locate
from accel_ckpt.store.remote.mirror import Mirror
from tests.support import files
from tests.support.command import command
from tests.support.files import DATA, tree
from tests.support.jobs import Job
from tests.support.ranks import run_ranks
from tests.support.servers import hub_server, s3_requests, web_server

FILE = "model.safetensors"


def weights(value, count=100_000):
    return save({"w": np.full(count, value, np.float32)})


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(remote, "_STREAM_BLOCK", 50_000)
    (top := tmp_path / "served").mkdir()
    (top / FILE).write_bytes(weights(1))
    with web_server(top) as server:
        server.top = top
        yield server


@pytest.mark.parametrize("folder", ["exp%2Fv2", "a%2fb/c", "lr=1e-3,a+b@c", "100%25%20%3D"])
def test_a_url_is_sent_as_it_was_typed(tmp_path, web, folder):
    (web.top / unquote(folder)).mkdir(parents=True)
    (web.top / unquote(folder) / FILE).write_bytes(weights(2))
    accel_ckpt.convert(f"{web.url}/{folder}/{FILE}", tmp_path / "out")
    assert set(load_file(tmp_path / "out" / FILE)["w"]) == {2}
    assert all(
        request.target.lower().startswith(f"/{folder}".lower()) for request in web.requests if FILE in request[0]
    )


def test_a_range_need_not_tell_the_files_length(tmp_path, web):
    web.tells_size = False
    accel_ckpt.copy(f"{web.url}/{FILE}", tmp_path / "out")
    assert tree(tmp_path / "out") == tree(web.top)


@pytest.mark.parametrize("kind", ["seconds", "date", "hub"])
def test_a_server_is_asked_again_when_it_says(web, monkeypatch, kind):
    answer = {
        "seconds": (429, {"Retry-After": 290}),
        "date": (503, {"Retry-After": email.utils.formatdate(time.time() + 290, usegmt=True)}),
        "hub": (429, {"RateLimit": '"resolvers";r=0;t=290'}),
    }[kind]
    monkeypatch.setattr(base, "time", mock.Mock(wraps=time, sleep=(slept := []).append))  # Other threads sleep too.
    web.fault = lambda name, span: answer if sum(slept) < 230 else None
    assert accel_ckpt.verify(f"{web.url}/{FILE}").ok
    web.fault = lambda name, span: (429, {"Retry-After": 86_400})
    assert "asks for a long wait" in command("verify", f"{web.url}/{FILE}").err
    assert sum(slept) <= 290


@pytest.mark.parametrize(("header", "count"), [("ETag", 100_000), ("Last-Modified", 100_000), (None, 100_001)])
def test_a_file_that_is_replaced_in_mid_read_is_refused(tmp_path, web, header, count):
    def replace(name, span):
        if span == (0, 50_000) and not (tmp_path / "once").exists():
            (tmp_path / "once").write_bytes(weights(2, count))
            (web.top / "new").hardlink_to(tmp_path / "once")
            (web.top / "new").replace(web.top / FILE)

    web.tags, web.fault = header, replace
    with pytest.raises(CheckpointError, match="was replaced on the server"):
        accel_ckpt.copy(f"{web.url}/{FILE}", tmp_path / "out")
    accel_ckpt.copy(f"{web.url}/{FILE}", tmp_path / "out")
    assert tree(tmp_path / "out") == {FILE: weights(2, count)}


@pytest.mark.parametrize("count", [100_000, 10])
def test_an_object_that_is_replaced_in_mid_read_is_refused(bucket, driver, count):
    driver.pipe(f"{bucket}/{FILE}", weights(1))
    file = locate(f"{bucket}/{FILE}")
    assert file.read(0, 100) == weights(1)[:100]
    driver.pipe(f"{bucket}/{FILE}", weights(2, count))
    with pytest.raises(CheckpointError, match="was replaced on the server"):
        file.read(200_000, 100)


def test_the_hub_is_read_at_one_commit(web):
    with hub_server(web.top) as hub:
        hub.repositories["o/m"].branches["exp/v2"] = hub.files_of("o/m").name
        file = locate(f"hf://o/m/{FILE}")
        start = file.read(0, 100)
        (web.top / FILE).write_bytes(weights(2))
        earlier = hub.repositories["o/m"].branches
        hub.create("o/m", web.top)
        hub.repositories["o/m"].branches["exp/v2"] = earlier["exp/v2"]
        assert start + file.read(100, file.size() - 100) == weights(1)
        assert accel_ckpt.diff("hf://o/m", web.top).equal
        assert not accel_ckpt.diff("hf://o/m@exp%2Fv2", web.top).equal
        assert "does not exist" in command("verify", "hf://o/none").err


def distil(root, mirror, environment, steps):
    os.environ.update(environment)
    job = Job("ddp")
    torch.manual_seed(0)
    job.accelerator.prepare(torch.nn.Linear(4, 4))  # It has no optimizer, so it counts as frozen.
    with s3_requests() as seen, CheckpointManager(job.accelerator, root, mirror=mirror, keep_last=1) as manager:
        manager.resume()
        for _ in range(steps):
            manager.wait()
            job.train(1)
            manager.save_state()
    return job.accelerator.num_processes, [key for method, key in seen if method == "put_object"]


def test_each_object_is_written_once_and_a_frozen_model_is_sent_once(tmp_path, bucket, s3, driver):
    def puts(root, steps):
        results = run_ranks(distil, 2, tmp_path / root, f"{bucket}/run", s3, steps, deadline=90)
        assert {world for world, _ in results} == {2}
        return Counter(key for _, keys in results for key in keys)

    written = puts("first", 2) + puts("second", 1)
    assert set(written.values()) == {1}
    assert [key for key in written if key.endswith("/model_1.safetensors")] == ["run/checkpoint-1/model_1.safetensors"]
    driver.rm(f"{bucket}/run/checkpoint-1", recursive=True)
    assert [each.ok for each in accel_ckpt.verify(f"{bucket}/run", all=True).checkpoints] == [True, True]


def distil_and_damage(root, mirror):
    job = Job("single")
    job.accelerator.prepare(torch.nn.Linear(4, 4))
    with CheckpointManager(job.accelerator, root, mirror=mirror) as manager:
        for step in range(1, 5):
            job.train(1)
            manager.save_state()
            manager.wait()
            if step == 2:
                files.flip_bit(mirror / "checkpoint-2/model_1.safetensors")


def test_a_folder_mirror_links_a_frozen_model_unless_its_copy_is_damaged(tmp_path):
    run_ranks(distil_and_damage, 1, tmp_path / "run", mirror := tmp_path / "mirror")
    inodes = [(mirror / f"checkpoint-{step}/model_1.safetensors").stat().st_ino for step in range(1, 5)]
    assert inodes[0] == inodes[1] != inodes[2] == inodes[3]
    assert accel_ckpt.verify(mirror / "checkpoint-4").ok


def test_the_cache_keeps_the_two_downloads_used_last_and_those_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CKPT_CACHE", str(tmp_path))
    (mine := tmp_path / ("0" * 16)).mkdir()
    (mine / "notes.txt").touch()
    with web_server(DATA / "release-0.2") as server:
        urls = [
            f"{server.url}/{run}/run/checkpoint-{n}"
            for run, n in zip(["history"] * 2 + ["stock"] * 2, (3, 4, 2, 3), strict=True)
        ]

        def cached_after(number):
            transfer.fetch(locate(urls[number]), transfer.folder_for(urls[number]), lambda: None)
            return [n for n, url in enumerate(urls) if transfer.folder_for(url).exists()]

        assert [cached_after(number) for number in (0, 1, 0, 2)] == [[0], [0, 1], [0, 1], [0, 2]]
        handle = ReadHandle(locate(transfer.folder_for(urls[0])))
        assert cached_after(3) == [0, 2, 3]
        handle.release()
        assert cached_after(1) == [1, 3]
    assert (mine / "notes.txt").exists()


ELSEWHERE = [Path("s3://b/run"), os.path.abspath("gs://b/run"), "user@host:/x", "host:~/x", "me@10.0.0.1:backups/run"]


@pytest.mark.parametrize(
    "address", [*ELSEWHERE, "backup:runs", "simplecache::s3://b/run", "file://host/run"], ids=range(8)
)
def test_an_address_on_another_machine_is_no_local_folder(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    source = DATA / "dcp-torch-w2/weights.safetensors"
    for use in (Mirror, lambda to: accel_ckpt.copy(source, to), lambda to: accel_ckpt.convert(source, to)):
        with pytest.raises(ValueError, match=r"lost a slash|another machine"):
            use(address)
    assert not os.listdir()


@pytest.mark.parametrize(
    "name", ["run-12:30/last", "bert@lr:3e-4", "run@min:loss", "exp:baseline", "/mnt/c:/run", "a@2025-01-01T12:30"]
)
def test_a_folder_may_have_a_colon_in_its_name(name):
    assert local_path(name) == Path(name)


@pytest.mark.parametrize(
    "login",
    ["me:hunter2@", "me:hunter/2@", "me:2hunter#x@", "me:a?hunter@", "me:a@hunter@", "me:a hunter@", "me@a:hunter/2@"],
)
def test_no_command_shows_a_password(tmp_path, web, bucket, login):
    source = DATA / "dcp-torch-w2/weights.safetensors"
    url = web.url.replace("://", f"://{login}") + "/run"
    for address in (url, url.replace("//", "/"), bucket.replace("://", f"://{login}"), f"{login}host:/run"):
        if address.startswith(login) and "/" in login:  # That is a folder in a folder.
            continue
        for arguments in (
            *([name, address] for name in ("ls", "inspect", "verify", "save")),
            *([name, source, address] for name in ("copy", "convert", "recover", "diff")),
            ["convert", source, tmp_path / "out", "--config", address],
            ["convert", f"{address}@best", tmp_path / "out"],
            ["prune", address, "--keep-last", 1],
            ["score", address, "a=1"],
            ["rollback", address, "--to", 1],
            ["watch", address, "--once", "--", "true", "{step}"],
        ):
            outcome = command(*arguments)
            assert outcome.status and "hunter" not in outcome.text, outcome.text
    for arguments in ([url], ["verify", source, url], ["verify", source, url, "--json"]):
        outcome = command(*arguments)
        assert outcome.status == 2 and "hunter" not in outcome.text, outcome.text


def test_a_config_that_is_not_found_is_named_without_its_signature(tmp_path, web):
    source = DATA / "dcp-torch-w2/weights.safetensors"
    outcome = command("convert", source, tmp_path / "out", "--config", f"{web.url}/none?signature=hunter2")
    assert "There is no config.json" in outcome.err and "hunter" not in outcome.text
