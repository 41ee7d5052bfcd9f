"""The command line on a machine that lacks torch or transformers, each time in a new process."""

import json
import subprocess
import sys

import pytest
import transformers
from safetensors.torch import save_file

import accel_ckpt
from tests.support import files
from tests.support.files import DATA

MAIN = "import sys; sys.modules[sys.argv.pop(1)] = None; from accel_ckpt.cli import main; main()"
DCP = DATA / "dcp-torch-w2"


def without(package, *arguments):
    line = [sys.executable, "-c", MAIN, package, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stdout + done.stderr
    return done


def names(package, done):
    return f"needs {package}, which is not installed: pip install {package}." in done.stderr


@pytest.mark.parametrize("package", ["torch", pytest.param("transformers", marks=pytest.mark.wider)])
def test_convert_writes_the_tensors_and_says_why_the_config_was_not_applied(tmp_path, package):
    source = DATA / "format-1-trainer/checkpoint-4"
    done = without(package, "convert", source, tmp_path / "out")
    assert (done.returncode, names(package, done)) == (0, True)
    assert "from_pretrained cannot load" in done.stderr and not (tmp_path / "out/config.json").exists()
    assert accel_ckpt.diff(source / "model.safetensors", tmp_path / "out").equal


@pytest.mark.parametrize("action", ["convert", "recover"])
def test_a_config_that_was_asked_for_names_the_package(tmp_path, action):
    source = files.sample(DCP.name, tmp_path) / "step2"
    if action == "recover":
        (source / ".metadata").unlink()
    done = without("torch", action, source, tmp_path / "out", "--config", DCP / "model")
    assert (done.returncode, names("torch", done), (tmp_path / "out").exists()) == (1, True, False)


def test_diff_says_that_it_could_not_match_the_names(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, tie_word_embeddings=True, **sizes))
    model.save_pretrained(tmp_path / "saved")
    save_file({name: weight.clone() for name, weight in model.state_dict().items()}, tmp_path / "live.safetensors")
    done = without("torch", "diff", tmp_path / "saved", tmp_path / "live.safetensors")
    assert (done.returncode, names("torch", done)) == (1, True)


def test_doctor_names_torch(tmp_path):
    done = without("torch", "doctor", tmp_path)
    assert (done.returncode, names("torch", done)) == (1, True)


@pytest.mark.wider
def test_doctor_makes_the_checks_that_need_no_transformers(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['transformers'] = None")  # For its own process.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = without("transformers", "doctor", tmp_path, "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, checks["versions"]["remedy"]) == (1, "pip install 'transformers>=4.57'")
    assert [checks[name]["result"] for name in ("folder", "DDP", "ZeRO-3")] == ["pass", "pass", "skip"]
