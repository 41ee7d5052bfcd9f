"""URLs as sources, copies and mirrors, against servers on loopback."""

import base64
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from unittest import mock

import pytest
import torch

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.errors import Kind
from accel_ckpt.store.remote import base, buckets, transfer
from accel_ckpt.store.remote import location as remote
from accel_ckpt.store.remote.addresses import locate
from tests.support import files
from tests.support.command import command
from tests.support.files import DATA, tree
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.servers import web_server

SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


def save(root):
    job = Job("zero3", model={"width": 700})
    job.train(1)
    CheckpointManager(job.accelerator, root).save_state()
    return job.weights()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("served") / "run é"
    return root, run_ranks(save, 2, root)[0]


@pytest.fixture
def web(saved, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    with web_server(saved[0].parent) as server:
        server.checkpoint = f"{server.url}/run%20%C3%A9/checkpoint-1"
        yield server


@pytest.mark.parametrize(("ranges", "index"), [(True, True), (True, False), (False, True)])
def test_every_command_takes_a_url(tmp_path, saved, web, ranges, index):
    web.ranges, web.index, local = ranges, index, saved[0] / "checkpoint-1"
    assert command("inspect", web.checkpoint).status == 0
    assert not ranges or web.sent < sum(map(len, tree(local).values())) / 10
    assert command("verify", f"{web.checkpoint}/").status == 0
    assert "checkpoint-1" in command("ls", web.checkpoint.rpartition("/")[0] if index else web.checkpoint).out
    for number, url in enumerate([web.checkpoint, f"{web.checkpoint}/unsharded/model/model.safetensors"]):
        assert command("convert", url, tmp_path / str(number)).status == 0
        assert tree(tmp_path / str(number)) == tree(local / "unsharded/model")
    assert command("copy", web.checkpoint, tmp_path / "copy").status == 0
    assert tree(tmp_path / "copy") == tree(local)


def test_a_missing_file_is_of_the_same_kind_on_a_server_as_on_a_disk(tmp_path, saved):
    folder = shutil.copytree(saved[0] / "checkpoint-1", tmp_path / "checkpoint-1")
    (folder / "random_states_0.pkl").unlink()
    with web_server(tmp_path) as server:
        for source in (folder, f"{server.url}/checkpoint-1"):
            assert [problem.kind for problem in accel_ckpt.verify(source).problems] == [Kind.MISSING]


def test_a_stock_checkpoint_is_found_by_the_index_page_and_only_its_weights_are_fetched(tmp_path):
    with web_server(DATA) as server:
        for name in ("dcp-torch-w2", "ds0.20.3-zero2-w3-frozen/checkpoint"):
            assert accel_ckpt.diff(
                accel_ckpt.convert(f"{server.url}/{name}", tmp_path, force=True).path, DATA / name
            ).equal


def test_convert_does_not_fetch_the_moments(tmp_path, saved, web):
    weights = accel_ckpt.convert(web.checkpoint, tmp_path).bytes
    moments = 2 * sum(t.nbytes for t in accel_ckpt.open_checkpoint(saved[0]).tensors(role="exp_avg").values())
    assert web.sent < weights + moments / 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "broke, 4 times: the connection ended"),
        ("short", "broke, 4 times: the connection ended"),
        (503, "broke, 4 times: HTTP 503"),
        (403, "refuses access to"),
        ("page", "is a web page"),
    ],
)
def test_the_error_tells_a_broken_transfer_from_a_bad_file_and_hides_credentials(tmp_path, web, fault, message):
    asked = []
    web.fault = lambda name, span: (asked.append(span) or fault) if name == SHARD else None
    url = web.checkpoint.replace("://", "://user:hunter2@") + "?token=hunter3"
    outcome = command("copy", url, tmp_path / "copy")
    assert (outcome.status, message in outcome.err, SHARD in outcome.err) == (1, True, True)
    assert "hunter" not in outcome.text
    assert len(asked) < 12
    assert not (tmp_path / "copy/accel_ckpt.json").exists()
    asked.clear()
    web.fault = lambda name, span: fault if name == SHARD and len(asked) < 2 and not asked.append(1) else None
    assert command("copy", url, tmp_path / "copy").status == int(fault in (403, "page"))


def test_a_download_goes_on_where_it_broke_and_a_bad_file_is_never_kept(tmp_path, saved, web, monkeypatch):
    monkeypatch.setattr(remote, "_STREAM_BLOCK", 50_000)
    starts = []
    web.fault = lambda name, span: "cut" if name == SHARD and span == (200_000, 250_000) else None
    assert command("copy", web.checkpoint, tmp_path / "copy").status == 1
    web.fault = lambda name, span: starts.append(span[0]) if name == SHARD and span[1] - span[0] == 50_000 else None
    assert command("copy", web.checkpoint, tmp_path / "copy").status == 0
    assert min(starts) == 200_000
    files.flip_bit(files.shard(tmp_path / "copy", 1))
    with web_server(tmp_path) as server:
        assert "the file at the source is itself bad" in command("copy", f"{server.url}/copy", tmp_path / "second").err
    assert not list((tmp_path / "second").rglob(SHARD))


WEIGHTS = "dcp-torch-w2/weights.safetensors"


def test_connections_are_reused_but_not_by_a_forked_process(monkeypatch):
    for name, value in {"EDGE": 1, "_SMALL": 0, "_MARGIN": 0}.items():  # So that each read is a request.
        monkeypatch.setattr(remote, name, value)
    with web_server(DATA) as server:
        file = locate(f"{server.url}/{WEIGHTS}")
        assert b"".join(file.read(start, 10) for start in range(0, 100, 10)) == (DATA / WEIGHTS).read_bytes()[:100]
        assert [request.client_port for request in server.requests] == [server.requests[0].client_port] * 11
        child = multiprocessing.get_context("fork").Process(target=file.read, args=(0, 10))
        child.start()
        child.join(30)
        file.read(100, 10)
        assert child.exitcode == 0
        assert server.requests[0].client_port == server.requests[-1].client_port != server.requests[-2].client_port


def test_a_proxy_comes_from_the_environment(tmp_path, monkeypatch):
    with web_server(tmp_path) as empty, web_server(DATA) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert accel_ckpt.diff(f"{empty.url}/{WEIGHTS}", DATA / WEIGHTS).equal
        assert (proxy.requests[0].target, empty.requests) == (f"{empty.url}/{WEIGHTS}", [])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert not locate(f"{empty.url}/{WEIGHTS}").is_file()


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_private_ca_is_trusted_only_when_it_is_named(tmp_path, monkeypatch, variable):
    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", "key", "-out", "ca"], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "both").write_text((tmp_path / "key").read_text() + (tmp_path / "ca").read_text())
    with web_server(DATA, tmp_path / "both") as server:
        refused = command("verify", f"{server.url}/{WEIGHTS}?token=hunter3")
        assert (refused.status, "certificate verify failed" in refused.err) == (1, True)
        assert "hunter" not in refused.text
        monkeypatch.setenv(variable, str(tmp_path / "ca"))
        assert accel_ckpt.diff(f"{server.url}/{WEIGHTS}", DATA / WEIGHTS).equal
        assert "Hostname mismatch" in command("verify", server.url.replace("127.0.0.1", "localhost")).err


@pytest.mark.parametrize("login", ["me:p%C3%A4ss%40@", ""])
def test_a_login_from_the_url_or_netrc_does_not_follow_a_redirect_to_another_host(tmp_path, monkeypatch, caplog, login):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login other password secret\n")
    with web_server(tmp_path) as front, web_server(DATA) as storage:
        front.redirect = storage.url.replace("127.0.0.1", "localhost") + "{path}?signature=hunter3"
        assert accel_ckpt.diff(f"{front.url.replace('://', '://' + login)}/{WEIGHTS}", DATA / WEIGHTS).equal
    expected = "Basic " + base64.b64encode(("me:päss@" if login else "other:secret").encode()).decode()
    assert {request.headers["Authorization"] for request in front.requests} == {expected}
    assert {request.headers["Authorization"] for request in storage.requests} == {None}
    assert "hunter" not in caplog.text


def test_a_redirect_that_leads_nowhere_is_reported_without_its_signature(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    with web_server(tmp_path) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ends = {"Connection refused": f"http://127.0.0.1:{deaf.getsockname()[1]}", "in a loop": server.url}
        for message, end in ends.items():
            server.redirect = end + "{path}?signature=hunter3"
            outcome = command("verify", f"{server.url}/model.safetensors")
            assert (outcome.status, message in outcome.err, "hunter" in outcome.text) == (1, True, False)


def load(source, environment, root=None, **options):
    os.environ.update(environment)
    job = Job("zero2", seed=1, model={"width": 700})
    manager = CheckpointManager(job.accelerator, root, **options)
    progress = manager.load_state(source) if source else manager.resume()
    manager.close()
    return job.weights(), progress


def test_load_state_takes_a_url_and_keeps_its_download(tmp_path, saved, web):
    for _ in range(2):
        web.sent = 0
        assert_same_tensors(run_ranks(load, 3, web.checkpoint, {"ACCEL_CKPT_CACHE": str(tmp_path)})[2][0], saved[1])
    assert web.sent < 50_000


@pytest.mark.wider
def test_copies_to_and_from_a_bucket(tmp_path, saved, bucket):
    for number, source in enumerate([saved[0] / "checkpoint-1", DATA / "dcp-torch-w2/step2"]):
        assert command("copy", source, f"{bucket}/step-{number}").status == 0
        assert command("verify", f"{bucket}/step-{number}").status == 0
        assert command("copy", f"{bucket}/step-{number}/", tmp_path / str(number)).status == 0
        assert tree(tmp_path / str(number)) == tree(source)
    assert "is not empty" in command("copy", source, f"{bucket}/step-0").err
    assert "Create the bucket first" in command("copy", source, "s3://no-such-bucket/step").err


def test_a_large_file_goes_up_in_parallel_parts_and_appears_whole_or_not_at_all(bucket, monkeypatch):
    import s3fs

    monkeypatch.setattr(buckets, "_PART", 5 << 20)
    content, call, meeting = os.urandom(11 << 20), s3fs.S3FileSystem.call_s3, threading.Barrier(3, timeout=10)

    def together(files, method, **options):
        meeting.wait() if method == "upload_part" and options["Key"] == "whole" else None
        return call(files, method, **options)

    def blocks(then=None):
        yield from (content[start : start + (1 << 20)] for start in range(0, len(content), 1 << 20))
        if then:
            raise then

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", together)
    transfer.put(locate(f"{bucket}/whole"), blocks, len(content))
    with pytest.raises(accel_ckpt.CheckpointError, match="fails its checksum"):
        transfer.put(
            locate(f"{bucket}/bad"), lambda: blocks(accel_ckpt.CheckpointError("fails its checksum")), 11 << 20
        )
    files = s3fs.S3FileSystem(skip_instance_cache=True)
    assert (locate(bucket).names(), files.list_multipart_uploads(bucket.removeprefix("s3://"))) == (["whole"], [])
    assert files.cat_file(f"{bucket}/whole") == locate(f"{bucket}/whole").read(0, len(content)) == content


@pytest.mark.wider
def test_a_listing_of_over_a_thousand_keys(saved, bucket):
    import s3fs

    accel_ckpt.copy(saved[0], f"{bucket}/run/z-last")
    s3fs.S3FileSystem(skip_instance_cache=True).pipe({f"{bucket}/run/log-{n}.txt": b"" for n in range(1001)})
    assert [(entry.name, entry.step) for entry in accel_ckpt.ls(f"{bucket}/run")] == [("z-last", 1)]


def train_with_a_mirror(root, mirror, environment, die_at=None):
    os.environ.update(environment)
    job = Job("zero3", model={"width": 700})
    put, weights = transfer.put, []

    def dying_put(target, *rest):
        if f"checkpoint-{die_at}/" in str(target) and target.name == SHARD.replace("rank_1", "rank_0"):
            os._exit(9)
        put(target, *rest)

    mock.patch.object(transfer, "put", dying_put).start()
    with CheckpointManager(job.accelerator, root, mirror=mirror, keep_last=1, background=True) as manager:
        for _ in range(3):
            job.train(1)
            weights.append(job.weights())
            manager.save_state()
            manager.wait()
    return weights


def test_a_resume_from_the_bucket_alone_after_a_kill_in_mid_upload(tmp_path, bucket, s3):
    expected = run_ranks(train_with_a_mirror, 2, tmp_path / "first", tmp_path / "second disk", {})[0]
    assert [entry.step for entry in accel_ckpt.ls(tmp_path / "second disk")] == [1, 2, 3]
    with pytest.raises(RanksFailed, match=r"exit codes \[9"):
        run_ranks(train_with_a_mirror, 2, tmp_path / "lost", f"{bucket}/run", s3, die_at=3)
    assert [entry.state for entry in accel_ckpt.ls(f"{bucket}/run")] == ["complete", "complete", "incomplete"]
    weights, progress = run_ranks(load, 3, None, s3, tmp_path / "empty", mirror=f"{bucket}/run")[2]
    assert progress.path == tmp_path / "empty/checkpoint-2"
    assert_same_tensors(weights, expected[1])
    files.flip_bit(files.shard(tmp_path / "first/checkpoint-3", 0))
    assert run_ranks(load, 1, None, {}, tmp_path / "first", mirror=tmp_path / "second disk")[0][1].step == 3


def outage(root, mirror):
    job = Job("single")
    go, upload, seen = threading.Event(), transfer.upload, []

    def held_then_failing(*arguments):
        assert go.wait(30)
        raise OSError("the network is down")

    manager = CheckpointManager(job.accelerator, root, mirror=mirror, keep_last=1)
    with mock.patch.object(transfer, "upload", held_then_failing):
        for _ in range(2):
            job.train(1)
            manager.save_state()
        seen.append([entry.step for entry in accel_ckpt.ls(root)])
        go.set()
        manager.wait()
    assert transfer.upload is upload
    manager.wait()
    manager.save_state()
    manager.close()
    return seen, [line for line in logged if line.startswith("WARNING")]


def test_a_failed_upload_is_reported_and_tried_again_and_holds_off_retention(tmp_path):
    ((seen, warnings),) = run_ranks(outage, 1, tmp_path / "run", tmp_path / "mirror")
    assert seen == [[1, 2]]
    assert all("is not mirrored yet" in line and "the network is down" in line for line in warnings)
    assert len(warnings) == 2
    assert [(entry.step, entry.state) for entry in accel_ckpt.ls(tmp_path / "mirror")] == [
        (n, "complete") for n in (1, 2, 2)
    ]


def mirrored_steps(root, mirror, start, steps):
    job = Job("single")
    with CheckpointManager(job.accelerator, root, mirror=mirror) as manager:
        manager.load_state(start) if start else None
        for count in steps:
            job.train(count)
            manager.save_state()
        return manager.resume().step


def test_saves_on_an_empty_disk_are_newer_than_the_mirrors(tmp_path):
    mirror = tmp_path / "mirror"
    run_ranks(mirrored_steps, 1, tmp_path / "first", mirror, None, [1, 1, 1])
    assert run_ranks(mirrored_steps, 1, tmp_path / "second", mirror, mirror / "checkpoint-1", [4]) == [5]


def terminated_with_a_slow_mirror(root, mirror):
    job, upload = Job("ddp"), transfer.upload
    mock.patch.object(transfer, "upload", lambda *arguments: time.sleep(1) or upload(*arguments)).start()
    with CheckpointManager(job.accelerator, root, mirror=mirror) as manager:
        job.train(1)
        os.kill(os.getpid(), signal.SIGTERM)
        manager.save_if_due()


def test_no_rank_leaves_on_sigterm_before_the_mirror_has_the_save(tmp_path):
    with pytest.raises(RanksFailed, match="143"):
        run_ranks(terminated_with_a_slow_mirror, 2, tmp_path / "run", tmp_path / "mirror")
    assert [entry.state for entry in accel_ckpt.ls(tmp_path / "mirror")] == ["complete"]


def test_a_download_that_goes_on_does_not_keep_a_file_that_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    (source := tmp_path / "last").mkdir()

    def save_as_stock(value):
        for name in ("optimizer.bin", "pytorch_model.bin"):
            torch.save({"weight": torch.full((50_000,), value)}, source / name)

    save_as_stock(1.0)
    with web_server(tmp_path) as server:
        broken = tmp_path / "copy" / ".accel_ckpt.staging/optimizer.bin"
        server.fault = lambda name, span: 503 if name == "pytorch_model.bin" and broken.exists() else None
        assert (command("copy", f"{server.url}/last", tmp_path / "copy").status, broken.exists()) == (1, True)
        save_as_stock(2.0)
        server.fault = lambda name, span: None
        assert command("copy", f"{server.url}/last", tmp_path / "copy").status == 0
    assert tree(tmp_path / "copy") == tree(source)


def test_downloads_share_a_folder_only_if_credentials_alone_differ():
    assert transfer.folder_for("hf://a/one@main/step-5") != transfer.folder_for("hf://b/two@main/step-5")
    assert transfer.folder_for("http://me:secret@host/step-5?token=1") == transfer.folder_for("http://host/step-5/")
