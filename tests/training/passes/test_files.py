"""The engine's files and tallies, against torch, safetensors, `zipfile` and the standard library's CRC-32."""

import zipfile
import zlib
from collections import OrderedDict
from contextlib import nullcontext
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_ckpt.formats.file_plan import CHUNK
from accel_ckpt.location import LocalPath
from accel_ckpt.store.checksums import RecordingHash
from accel_ckpt.store.disk import DurableFile
from accel_ckpt.store.file_hash import is_unchanged
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.passes import device, reading, sources
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.training.save.frozen import FrozenDigests
from accel_ckpt.training.staging.snapshot import Snapshots
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state.digests import Span, measure
from tests.support.marks import needs_dcp_options, needs_newer_dtypes

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.complex64]


def as_a_device():
    """Host tensors then take a device's way: through torch's copies, and never by address."""
    return mock.patch.object(device, "is_host", return_value=False)


def raw(tensor):
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def noise(size, dtype, seed=0):
    count = size // dtype.itemsize
    content = torch.randint(1 << 62, (size // 8 + 1,), generator=torch.Generator().manual_seed(seed))
    return (
        content.view(torch.uint8)[: count * dtype.itemsize].clone().view(dtype)
        if count
        else torch.empty(0, dtype=dtype)
    )


def write(folder, threads, save):
    writer = Writer(folder, Cluster(60))
    writer.ledger.threads = threads
    save(writer)
    records = writer.finish()
    for name, record in records.items():
        digest = RecordingHash(record.parts)
        digest.update((folder / name).read_bytes())
        assert (digest.size, digest.xxh3, digest.record().tail) == (record.size, record.xxh3, record.tail)
        assert is_unchanged(LocalPath(folder / name), record)
    return writer, records


SIZES = st.one_of(st.integers(0, 300), st.sampled_from([1, 7, 8, 9, 16]).map(lambda n: n * CHUNK - 400))


@needs_newer_dtypes
@needs_dcp_options
@settings(max_examples=20)
@given(
    st.lists(st.tuples(SIZES, st.integers(0, 800), st.sampled_from(DTYPES)), max_size=4),
    st.integers(1, 4),
    st.booleans(),
)
def test_the_libraries_read_each_kind_of_file(tmp_path_factory, entries, threads, is_device):
    folder = tmp_path_factory.mktemp("files")
    state = {f"t{n}": noise(size + more * (size > 300), dtype, n) for n, (size, more, dtype) in enumerate(entries)}

    def save(writer):
        writer.save("a.pt", state)
        writer.save_tensors("a.safetensors", state, {})
        writer.save_dcp("dcp", state | {"note": "text"})

    with as_a_device() if is_device else nullcontext():
        write(folder, threads, save)
        ours = reading.load(folder / "a.pt")
    assert zipfile.ZipFile(folder / "a.pt").testzip() is None
    assert (folder / "a.safetensors").read_bytes() == safetensors.torch.save(state, {"format": "pt"})
    from_dcp = {name: torch.zeros_like(tensor) for name, tensor in state.items()} | {"note": None}
    dcp.load(from_dcp, checkpoint_id=folder / "dcp", no_dist=True)
    assert from_dcp.pop("note") == "text"
    for loaded in (ours, from_dcp, torch.load(folder / "a.pt"), torch.load(folder / "a.pt", mmap=True)):
        assert {n: (t.dtype, raw(t)) for n, t in loaded.items()} == {n: (t.dtype, raw(t)) for n, t in state.items()}
    for file in folder.rglob("*.*"):
        file.unlink()


def test_a_checksum_does_not_depend_on_the_threads(tmp_path):
    state = [noise(size, torch.float32) for size in (20 * CHUNK, 12, 9 * CHUNK)] + [
        torch.ones(1) for _ in range(30_000)
    ]
    records = [write(tmp_path, n, lambda writer: writer.save("a.pt", state))[1]["a.pt"] for n in (1, 3)]
    assert records[0] == records[1] and len(records[0].parts) > 3
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None


def unusual_state():
    flat, noted = torch.arange(24.0), torch.ones(2)
    noted.note = "kept"
    return OrderedDict(
        flat=flat,
        again=flat,
        view=flat[4:].view(4, 5).T,
        parameter=torch.nn.Parameter(torch.ones(3)),
        learns=torch.ones(2, requires_grad=True),
        expanded=torch.ones(1).expand(3, 2),
        conjugate=torch.tensor([1 + 2j]).conj(),
        float8=torch.ones(3).to(torch.float8_e4m3fn),
        sparse=torch.eye(3).to_sparse(),
        quantized=torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8),
        meta=torch.empty(3, device="meta"),
        empty=torch.empty(0, 3),
        noted=noted,
        storage=torch.ones(2).untyped_storage(),
    )


@pytest.mark.parametrize("way", [nullcontext, as_a_device])
def test_unusual_tensors_come_back_as_from_torchs_own_file(tmp_path, way):
    torch.save(unusual_state(), tmp_path / "stock.pt")
    with way():
        write(tmp_path, 2, lambda writer: writer.save("a.pt", unusual_state()))
        ours = reading.load(tmp_path / "a.pt", weights_only=False)
    stock = torch.load(tmp_path / "stock.pt", weights_only=False)
    for loaded in (ours, torch.load(tmp_path / "a.pt", weights_only=False)):
        assert repr(loaded) == repr(stock)
        assert loaded["again"] is loaded["flat"] and loaded["noted"].note == "kept"
        assert loaded["view"].untyped_storage().data_ptr() == loaded["flat"].data_ptr()
        assert loaded["view"].stride() == stock["view"].stride()


@pytest.mark.parametrize("way", [nullcontext, as_a_device])
@needs_newer_dtypes
def test_values_that_do_not_lie_in_a_row_are_written_in_one(tmp_path, way):
    large = noise(3 * CHUNK, torch.int32).view(3, 512, 512)
    state = {"permuted": large.permute(2, 0, 1), "cut": large[1:, 5:, ::2], "conjugate": torch.tensor([1 + 2j]).conj()}
    with way():
        write(tmp_path, 2, lambda writer: writer.save_tensors("a.safetensors", state, {}))
    loaded = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert {name: raw(tensor) for name, tensor in loaded.items()} == {name: raw(t) for name, t in state.items()}


def test_the_parts_of_a_flat_tensor_are_digested_on_its_way_to_the_file(tmp_path):
    flat = torch.randn(5 * CHUNK, generator=torch.Generator().manual_seed(0))
    ranges = [(0, 3), (3, CHUNK), (CHUNK + 10, 4 * CHUNK - 10)]
    flat[CHUNK + 5] = torch.nan  # In none of them.
    flat[-1] = -torch.inf
    wanted = [(sources.of_tensor(flat, start, count), torch.bfloat16) for start, count in ranges]
    values = [flat[start:][:count].clone() for start, count in ranges]

    def save(writer):
        for source, rounding in wanted:
            writer.ledger.expect(source, rounding)
        writer.save("a.pt", flat)

    writer, _ = write(tmp_path, 3, save)
    flat.zero_()
    tallies = writer.ledger.tallies_of(wanted)
    assert [tally.crc for tally in tallies] == [zlib.crc32(raw(each)) for each in values]
    assert [tally.rounded_crc for tally in tallies] == [zlib.crc32(raw(each.bfloat16())) for each in values]
    assert [tally.health for tally in tallies] == ["finite", "finite", "inf"]
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None


def test_a_new_tensor_at_a_saved_ones_address_is_read_anew(tmp_path):
    writer, _ = write(tmp_path, 1, lambda writer: [writer.save(f"{n}.pt", torch.zeros(8)) for n in range(20)])
    for _ in range(20):
        [tally] = writer.ledger.tallies_of([(sources.of_tensor(ones := torch.ones(8)), None)])
        assert tally.crc == zlib.crc32(raw(ones))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_nan_and_inf_are_laid_to_their_own_tensor(dtype):
    largest = torch.finfo(dtype).max
    cases = [(0, "finite"), (largest, "finite"), (-largest, "finite"), (torch.inf, "inf"), (-torch.inf, "inf")]
    cases += [(torch.nan, "nan"), (-torch.nan, "nan")]
    tensors = [torch.tensor([1, value, -1], dtype=dtype) for value, _ in cases] + [torch.full([5], -1)]
    tallies = Ledger(2).tallies_of([(sources.of_tensor(tensor), None) for tensor in tensors])
    assert [tally.health for tally in tallies] == [*(health for _, health in cases), "finite"]


@pytest.mark.parametrize("way", [nullcontext, as_a_device])
def test_a_loaders_copies_give_what_torchs_do(way):
    origin = torch.randn(700, 900, generator=torch.Generator().manual_seed(0))
    targets = [torch.zeros(700, 900), torch.zeros(900, 700).T, torch.zeros(700, 900).double(), torch.zeros(2, 700, 900)]
    targets += [torch.zeros(700 * 900 + 3)[3:].view(700, 900), torch.nn.Parameter(torch.zeros(700, 900))]
    with way(), reading.through_the_engine(), mock.patch.object(reading, "fill", wraps=reading.fill) as fill:
        with pytest.raises(RuntimeError, match="leaf Variable"):
            targets[-1].copy_(origin)
        with torch.no_grad():
            assert all(target.copy_(origin) is target for target in targets)
    assert all(torch.equal(target.float(), origin.expand_as(target)) and target._version for target in targets)
    assert fill.call_count == 3


@pytest.mark.wider
def test_files_above_4_gib(tmp_path):
    large, after = torch.zeros(1).expand((1 << 30) + 7).contiguous(), torch.arange(5.0)
    large[-1] = 3
    state = {"large": large, "tail": after}
    steps = {
        "a.pt": (lambda writer: writer.save("a.pt", state), lambda file: torch.load(file, mmap=True)),
        "a.st": (lambda writer: writer.save_tensors("a.st", state, {}), safetensors.torch.load_file),
    }
    for name, (save, load) in steps.items():
        save(writer := Writer(tmp_path, Cluster(60)))
        assert is_unchanged(LocalPath(tmp_path / name), writer.finish()[name])
        loaded = load(tmp_path / name)
        assert (len(loaded["large"]), loaded["large"][-1], loaded["tail"].tolist()) == (len(large), 3, after.tolist())
        assert name != "a.pt" or zipfile.ZipFile(tmp_path / name).testzip() is None
        (tmp_path / name).unlink()
    Writer(tmp_path, Cluster(60)).save_dcp("dcp", state)
    large[-1], after[:] = 0, 0
    dcp.load(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert (large[-1], after[-1]) == (3, 4)
    (tmp_path / "dcp/__0_0.distcp").unlink()


def test_files_that_cannot_be_mapped_are_read_as_torch_reads_them(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    write(tmp_path, 1, lambda writer: writer.save("wrapper.pt", TwoTensor(torch.ones(2), torch.zeros(2))))
    loaded = reading.load(tmp_path / "wrapper.pt", "cpu", weights_only=False)
    assert (loaded.a.tolist(), loaded.b.tolist()) == ([1, 1], [0, 0])
    torch.save(values := torch.arange(400.0), tmp_path / "plain.pt")
    torch.save(values, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "deflated.pt", "w", 8) as deflated:
        for name in plain.namelist():
            deflated.writestr(name, plain.read(name))
    assert all(torch.equal(reading.load(tmp_path / name), values) for name in ("legacy.pt", "deflated.pt"))


def test_a_helper_that_outlives_an_interrupt_writes_into_no_other_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), DurableFile(tmp_path / "ours") as file:
        raise KeyboardInterrupt
    with (tmp_path / "users").open("wb"), pytest.raises(OSError, match="ours"):
        file.write_at(0, b"late")
    assert not (tmp_path / "users").read_bytes()


def test_what_found_no_room_in_a_snapshot_may_move_before_it_is_written(tmp_path):
    values, snapshots = torch.arange(float(CHUNK)), Snapshots()
    snapshots.begin(0)
    writer = Writer(tmp_path, Cluster(60), snapshots=snapshots)
    writer.save("a.pt", values)
    values.share_memory_()
    writer.finish()
    assert torch.equal(torch.load(tmp_path / "a.pt"), torch.arange(float(CHUNK)))


@pytest.mark.parametrize("index", [1, 5, 63_000, -1])
def test_a_frozen_weight_on_a_device_is_digested_again_after_any_change(index):
    weight, frozen, key = torch.ones(64_004).bfloat16()[1:], FrozenDigests(), Key("model", "weight", "w")
    with as_a_device():
        before = frozen.add(key, Span.whole(weight))
        weight.data[index] = 2
        assert before != frozen.add(key, Span.whole(weight)) == [(key, measure(Span.whole(weight)))]
