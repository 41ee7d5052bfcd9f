"""A generated script trains, draws, writes and ends the same with stock and under `install`."""

import pytest
from safetensors.torch import load_file

from accel_ckpt.store.journal import JOURNAL
from accel_ckpt.training.cluster import roll_call
from tests.launch import twin_scripts
from tests.support.marks import wider_cases
from tests.support.ranks import RanksFailed, run_ranks

QUICK, ALL = 5, 30


def run(lines, folder, options, has_engine):
    roll_call.PATIENCE[None] = 1
    twin_scripts.run(lines, folder, options, has_engine)


def outcome(lines, folder, world, options, has_engine):
    folder.mkdir()
    with pytest.raises(RanksFailed) as end:
        run_ranks(run, world, lines, folder, options, has_engine, deadline=60, grace=20)
    notes = [(folder / f"notes-{rank}.jsonl").read_text().splitlines() for rank in range(world)]
    assert len(notes[0]) >= len(lines) - 1, str(end.value)
    files = {str(file.relative_to(folder)): file for file in folder.glob("*/**/*") if file.is_file()}
    files = {name: file for name, file in files.items() if file.name != JOURNAL}
    return end.value.exit_codes, notes, files


def content(file):
    if file.suffix == ".safetensors":
        return {name: tensor.tolist() for name, tensor in load_file(file).items()}
    if file.name == twin_scripts.EngineScript.weights:
        return {name: tensor.tolist() for name, tensor in twin_scripts.tensors_in(file).items()}
    return file.read_text() if file.suffix == ".txt" or file.name == "latest" else None


def folders(files):
    return {"/".join(name.split("/")[: 3 if "trainer/" in name else 2]) for name in files}


@pytest.mark.parametrize("seed", [*range(QUICK), *wider_cases(range(QUICK, ALL))])
def test_a_script_does_the_same_with_and_without_us(tmp_path, seed):
    lines, world = twin_scripts.generate(seed), 1 + (seed + seed // 10) % 2
    compare(lines, tmp_path, world, has_engine=False)


@pytest.mark.parametrize("seed", [3, *wider_cases([0, 1, 2, *range(4, 10)])])
def test_a_plain_deepspeed_script_does_the_same_with_and_without_us(tmp_path, seed):
    compare(twin_scripts.generate_for_an_engine(seed), tmp_path, 2 - (seed % 3 == 2), has_engine=True)


def compare(lines, tmp_path, world, has_engine):
    status, notes, files = outcome(lines, tmp_path / "stock", world, None, has_engine)
    for background in (False, True):
        ours = outcome(lines, tmp_path / f"background-{background}", world, {"background": background}, has_engine)
        assert ours[:2] == (status, notes), lines
        assert folders(ours[2]) == folders(files), lines
        assert {name: content(ours[2][name]) for name in files if name in ours[2]} == {
            name: content(file) for name, file in files.items()
        }, lines
