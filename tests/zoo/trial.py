"""One entry of the zoo, on a ZeRO-3 rank: its copy and its conversion against the library's own save and load."""

import json
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import deepspeed
import peft
import torch
import transformers
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from accel_ckpt import CheckpointError, CheckpointManager, convert
from tests.support import jobs
from tests.support.ranks import logged
from tests.zoo.architectures import TooLarge, tiny
from tests.zoo.methods import METHODS, resize

PASSED, FAILED, REFUSED, NOT_TINY, LIBRARY = "passed", "FAILED", "refused", "not tiny", "library"
"""`refused` is a clear error or warning of ours. `library` fails in the same way without accel_ckpt."""
OUTSIDE = "trained_outside_adapter.safetensors"


class Verdict(NamedTuple):
    name: str
    kind: str
    detail: str = ""


def run_trial(name):
    logged.clear()
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(name, Path(folder))
        try:
            return Verdict(name, *trial.run())
        except TooLarge as error:
            return Verdict(name, NOT_TINY, str(error))
        except Exception as error:
            traceback.print_exc()
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:250]}"
            kind = LIBRARY if trial.step.startswith("the library") else FAILED
            return Verdict(name, kind, f"{trial.step}: {reason}")


class Trial:
    def __init__(self, name, folder):
        self.name, self.folder, self.step = name, folder, "the library's model"
        self.architecture, self.adapt = METHODS.get(name, (name, None))
        self.live, self.trained = {}, []

    def run(self):
        self.save(self.build())
        if warnings := [line for line in logged if line.startswith("WARNING")]:
            return REFUSED, warnings[0]
        theirs, copy, converted = (self.folder / name for name in ("theirs", "ours/unsharded/model", "converted"))
        self.step = "convert"
        try:
            notes = convert(self.folder / "ours", converted).notes
        except CheckpointError as error:
            return REFUSED, str(error)
        expected = tensors_in(theirs)
        for self.step, folder in (("the copy", copy), ("convert", converted)):
            assert_equal(tensors_in(folder), expected)
            assert configs_in(folder).keys() == configs_in(theirs).keys(), f"other configs; {notes}"
        self.step = "the copy"
        assert configs_in(copy) == configs_in(theirs), "its config differs"
        loads = {"loading the copy": copy}
        if self.adapt or configs_in(converted) != configs_in(copy):  # Else it is the same model, as just proved.
            loads["loading what convert wrote"] = converted
        for self.step, folder in loads.items():
            try:
                self.load(folder)
            except Exception:
                ours, self.step = self.step, "the library's own save does not load"
                self.load(theirs)
                self.step = ours
                raise
        return PASSED, " ".join(note for note in notes if "was taken from" in note or "cannot" in note)

    def build(self):
        unset_hf_deepspeed_config()
        torch.manual_seed(0)
        model = scrambled(tiny(self.architecture), everything=True).bfloat16()
        if self.adapt:
            model.save_pretrained(self.folder / "base")
            model = scrambled(self.adapt(self.base()), everything=False)
        return model

    def base(self):
        base = getattr(transformers, self.architecture).from_pretrained(self.folder / "base", dtype=torch.bfloat16)
        base.config.use_cache = False  # X-LoRA insists.
        return base

    def save(self, model):
        self.step = "the library's ZeRO-3"
        AcceleratorState._reset_state()
        accelerator = jobs.new_accelerator("zero3")
        self.trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        engine, _ = accelerator.prepare(model, torch.optim.AdamW(map(model.get_parameter, self.trained)))
        assert engine.zero_optimization_stage() == 3
        assert not any(parameter.numel() for parameter in model.parameters())
        self.step, drawn = "save_state", torch.get_rng_state()
        CheckpointManager(accelerator).save_state(self.folder / "ours")
        assert torch.equal(drawn, torch.get_rng_state()), "it drew random numbers"
        self.step = "the library's save_pretrained"
        engine.destroy()  # Its hooks would free the gathered weights as a prompt's encoder runs.
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            # Copies, as Trainer passes: gathered weights may share one buffer, which save_pretrained takes for ties.
            state = {name: t for name, t in model.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
            copies = {id(tensor): tensor.detach().clone() for tensor in state.values()}
            self.live = {name: copies[id(tensor)] for name, tensor in state.items()}
            model.eval().save_pretrained(self.folder / "theirs", state_dict=dict(self.live))
        unset_hf_deepspeed_config()

    def load(self, folder):
        if self.adapt:
            return self.load_adapter(folder)
        cls = getattr(transformers, self.architecture)
        model, report = cls.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
        assert not report["missing_keys"], f"missing {sorted(report['missing_keys'])[:2]}"
        unsaved = model._keys_to_ignore_on_save or ()
        return self.assert_live({name: t for name, t in model.state_dict().items() if name not in unsaved})

    def load_adapter(self, folder):
        base = resize(self.base()) if "resized" in self.name else self.base()
        names = [file.parent.name for file in folder.glob("*/adapter_config.json")]
        if "add-adapter" in self.name:
            base.load_adapter(str(folder), "sft" if "named" in self.name else "default")
            model = base
        elif (folder / "adapter_config.json").exists():
            model = peft.PeftModel.from_pretrained(base, folder)
            for name in names:
                model.load_adapter(folder / name, name)
        else:
            model = peft.PeftModel.from_pretrained(base, folder / names[0], names[0])
        if (folder / OUTSIDE).exists():
            assert not model.load_state_dict(load_file(folder / OUTSIDE), strict=False).unexpected_keys
        assert (folder / OUTSIDE).exists() == ("outside" in self.name and folder.name != "theirs")
        state = model.state_dict()
        if "prompt_embeddings" in (saved := tensors_in(folder).get("adapter_model.safetensors", {})):
            assert same(model.prompt_encoder["default"].embedding.weight, saved["prompt_embeddings"])
        elif not self.name.endswith(("pruned", "top-k")):  # Those save less than they hold.
            self.assert_live({name: state[name] for name in self.trained if folder.name != "theirs" or "lora" in name})

    def assert_live(self, state):
        wrong = [
            name for name, tensor in state.items() if torch.is_tensor(tensor) and not same(tensor, self.live[name])
        ]
        assert not wrong, f"{len(wrong)} tensors load with other values, as {wrong[0]}"


def scrambled(model, everything):
    """No two tensors alike, so that a swap shows."""
    with torch.no_grad():
        for tensor in model.state_dict(keep_vars=True).values():
            if torch.is_tensor(tensor) and tensor.is_floating_point() and (everything or tensor.requires_grad):
                tensor.add_(torch.rand_like(tensor) / 8)
    return model


def same(first, second):
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), 0, 0, equal_nan=True)


def tensors_in(folder):
    files = [file for file in folder.rglob("*.safetensors") if file.name != OUTSIDE]
    return {str(file.relative_to(folder)): load_file(file) for file in files}


def configs_in(folder):
    files = [*folder.glob("config.json"), *folder.rglob("adapter_config.json")]
    configs = {str(file.relative_to(folder)): json.loads(file.read_text()) for file in files}
    for config in configs.values():  # PEFT lists a set, in any order.
        config |= {key: sorted(value) for key, value in config.items() if "modules" in key and isinstance(value, list)}
    return configs


def assert_equal(found, expected):
    assert found.keys() == expected.keys(), f"{sorted(found)}, not {sorted(expected)}"
    for file, tensors in expected.items():
        assert not (odd := found[file].keys() ^ tensors.keys()), f"only one has {sorted(odd)[:2]}"
        for name, tensor in tensors.items():
            assert found[file][name].dtype == tensor.dtype, f"{name} is {found[file][name].dtype}, not {tensor.dtype}"
            assert same(found[file][name], tensor), f"{name} differs"
