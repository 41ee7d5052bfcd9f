"""Tensors and objects that only torch understands: whatever stock saves and loads, we do too, with the same values."""

import collections
import importlib.util
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save
from torch import nn
from torch.utils._pytree import tree_map_only

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointManager
from tests.formats.test_damage import rewrite_pickle
from tests.support import data, jobs
from tests.support.arguments import new_arguments
from tests.support.marks import needs_newer_dtypes
from tests.support.ranks import logged, run_ranks


class Tagged(torch.Tensor):
    pass


class Boxed(torch.Tensor):
    """A wrapper that does not say what it wraps."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        result = function(*tree_map_only(cls, lambda each: each.inner, arguments), **(options or {}))
        return tree_map_only(torch.Tensor, cls, result)


def of_bits(dtype):
    return torch.randint(100, (4, 16), dtype=torch.uint8).view(dtype)


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layer := nn.Linear(4, 4), Int8WeightOnlyConfig())
    return layer.weight.detach()


TENSORS = {
    "coo": lambda: (torch.eye(4) * torch.rand(4)).to_sparse(),
    "csr": lambda: (torch.eye(4) * torch.rand(4)).to_sparse_csr(),
    "qint8": lambda: torch.quantize_per_tensor(torch.rand(4, 4), 0.1, 0, torch.qint8),
    "subclass": lambda: torch.rand(4, 4).as_subclass(Tagged),
    "wrapper": lambda: Boxed(torch.rand(4, 4)),
}
for name in ("float4_e2m1fn_x2", "complex32", "complex128", "uint16", "uint64", "bits8"):
    if hasattr(torch, name):
        TENSORS[name] = lambda name=name: of_bits(getattr(torch, name))
if importlib.util.find_spec("torchao"):
    TENSORS["torchao"] = torchao_int8


def values_of(tensor):
    if isinstance(tensor, Boxed):
        tensor = tensor.inner
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized or type(tensor).__module__.startswith("torchao"):
        tensor = tensor.dequantize()
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).tolist()


class Model(nn.Module):
    new_optimizer = torch.optim.AdamW

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, inputs):
        return {"loss": self.layer(inputs.to(self.layer.weight.dtype)).square().mean()}


class SparseMomentum(Model):
    new_optimizer = staticmethod(partial(torch.optim.SGD, lr=0.1, momentum=0.9))

    def __init__(self):
        super().__init__()
        self.layer = nn.Embedding(4, 4, sparse=True)

    def forward(self, inputs):
        return {"loss": self.layer(inputs.long()).square().mean()}


class WithViews(Model):
    def __init__(self):
        super().__init__()
        weight = self.layer.weight.detach()
        self.views = nn.ParameterList([weight, weight[1:3], weight.view(-1)])

    def forward(self, inputs):
        return {"loss": super().forward(inputs)["loss"] + sum(view.sum() for view in self.views)}


def with_tensors(kinds):
    model = Model()
    for kind in kinds:
        model.register_buffer(f"buffer_{kind}", TENSORS[kind]())
        model.register_parameter(f"frozen_{kind}", nn.Parameter(TENSORS[kind](), requires_grad=False))
    return model


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


class Job:
    def __init__(self, accelerator, build, seed, held=None):
        accelerator.free_memory()
        accelerator._custom_objects.clear()
        torch.manual_seed(seed)
        self.accelerator, self.module = accelerator, build()
        optimizer = self.module.new_optimizer([p for p in self.module.parameters() if p.requires_grad])
        self.model, self.optimizer = accelerator.prepare(self.module, optimizer)
        self.holder = Holder(held() if held else None)
        accelerator.register_for_checkpointing(self.holder)

    def step(self):
        self.accelerator.backward(self.model(torch.ones(2, 4))["loss"])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def values(self):
        slots = self.optimizer.state_dict().get("state", {}).get(0, {})
        every = [*self.module.state_dict().values(), *(self.holder.state or ()), *slots.values()]
        return [values_of(tensor) for tensor in every if torch.is_tensor(tensor)]


ROUTES = [("stock", "ours"), (False, "ours"), (True, "ours"), (False, "stock")]
"""Who saves: stock, or we, with this value of `background`. Then who loads."""


def round_trips(accelerator, build, held, folder, is_safe=False, routes=ROUTES):
    for index, (saver, loader) in enumerate(routes):
        job, place = Job(accelerator, build, 0, held), folder / str(index)
        job.step()
        if saver == "stock":
            accelerator.save_state(str(place), safe_serialization=is_safe)
            accelerator.wait_for_everyone()
        else:
            with CheckpointManager(accelerator, background=saver) as manager:
                manager.save_state(place)
        job.step()
        expected = job.values()
        assert not accel_ckpt.verify(place).problems
        assert not accel_ckpt.inspect(place).problems
        job = Job(accelerator, build, 1, held)
        with torch.serialization.safe_globals([Tagged, Boxed]):
            if loader == "stock":
                accelerator.load_state(str(place))
            else:
                with CheckpointManager(accelerator) as manager:
                    manager.load_state(place)
        job.step()
        assert job.values() == expected, (folder.name, saver, loader)
    assert not [line for line in logged if "not as they were saved" in line]


IN_SAFETENSORS = [kind for kind in ("subclass", "float4_e2m1fn_x2", "uint16", "uint64") if kind in TENSORS]
CASES = {
    "types of safetensors": (partial(with_tensors, IN_SAFETENSORS), None, True),
    "all types": (partial(with_tensors, TENSORS), lambda: [make() for make in TENSORS.values()], False),
    "other types": (partial(with_tensors, ["complex128", "bits8"]), None, False),
    "views": (WithViews, None, True),
    "sparse slots": (SparseMomentum, None, True),
}


def each_route(name, backend, folder):
    build, held, is_safe = CASES[name]
    round_trips(jobs.new_accelerator(backend, {"bf16": False}), build, held, folder, is_safe)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param("types of safetensors", "single", marks=needs_newer_dtypes),
        ("all types", "single"),
        ("other types", "single"),
        ("views", "single"),
        ("sparse slots", "single"),
        pytest.param("views", "ddp", marks=pytest.mark.wider),
        ("views", "zero2"),
        pytest.param(
            "other types",
            "zero2",
            marks=[pytest.mark.wider, pytest.mark.needs("deepspeed", "0.20", "it cannot broadcast them")],
        ),
    ],
)
def test_we_and_stock_load_what_either_saved(tmp_path, name, backend):
    run_ranks(each_route, 2 if backend == "ddp" else 1, name, backend, tmp_path, deadline=60)
    if CASES[name][2]:
        copy = load_file(tmp_path / "1/unsharded/model/model.safetensors")
        assert copy.keys() == CASES[name][0]().state_dict().keys()
        assert accel_ckpt.diff(tmp_path / "1", tmp_path / "1/unsharded/model").equal


def saved_or_loaded(backend, folder):
    job = Job(jobs.new_accelerator(backend), partial(with_tensors, ["complex128"]), len(backend))
    job.module.register_buffer("sparse", TENSORS["coo"]())  # DDP could not have sent it to the other rank.
    manager = CheckpointManager(job.accelerator)
    if backend == "ddp":
        manager.save_state(folder)
    else:
        manager.load_state(folder)
    return job.values()


@pytest.mark.needs("torch", "2.13", "its DDP cannot broadcast these types")
def test_they_load_on_another_number_of_ranks(tmp_path):
    expected = run_ranks(saved_or_loaded, 2, "ddp", tmp_path, deadline=60)[0]
    assert run_ranks(saved_or_loaded, 1, "single", tmp_path, deadline=60) == [expected]


@needs_newer_dtypes
def test_a_type_of_the_future_is_no_damage(tmp_path):
    state = {"new": torch.ones(2, dtype=torch.uint16), "old": torch.tensor([1.0, torch.nan])}
    torch.save(state, tmp_path / "model.pt")
    rewrite_pickle(tmp_path / "model.pt", lambda content: content.replace(b"uint16", b"posit9"))
    (tmp_path / "model.safetensors").write_bytes(save(state).replace(b"U16", b"P09"))
    for file in tmp_path.iterdir():
        assert [problem.cause for problem in accel_ckpt.verify(file).problems] == ["holds NaN or Inf in old"]
        assert accel_ckpt.inspect(file).models[0].tensors == 2
        with pytest.raises(accel_ckpt.CheckpointError, match="safetensors cannot hold"):
            accel_ckpt.convert(file, tmp_path.parent / "converted")


def nested(wrap, depth):
    node = {"leaf": 1}
    for _ in range(depth):
        node = wrap(node)
    return node


def large_objects():
    ring = [collections.OrderedDict(number=number) for number in range(20)]
    for member in ring:
        member["others"] = list(ring)
    return [
        nested(lambda node: {"next": node}, 200),
        nested(lambda node: (node,), 200),
        nested(lambda node: [node, node], 100),
        nested(lambda node: (node, node), 100),
        {1 << 20_000: 1 << 20_000},
        ring,
    ]


class WithExtraState(Model):
    def get_extra_state(self):
        return large_objects()

    def set_extra_state(self, state):
        assert state[4] == {1 << 20_000: 1 << 20_000}


def with_large_objects(folder):
    accelerator = jobs.new_accelerator("single")
    for index, saver in enumerate(("stock", False, True)):
        Job(accelerator, WithExtraState, 0, large_objects)
        if saver == "stock":
            accelerator.save_state(str(folder / str(index)), safe_serialization=False)
        else:
            with CheckpointManager(accelerator, background=saver) as manager:
                manager.save_state(folder / str(index))
        assert accel_ckpt.verify(folder / str(index)).ok
        job = Job(accelerator, WithExtraState, 1)
        with CheckpointManager(accelerator) as manager, patch("accelerate.utils.load", unsafe_load):
            manager.load_state(folder / str(index))
        assert job.holder.state[0] == large_objects()[0]
    return logged


def unsafe_load(file, map_location=None, **_):
    """torch's safe loader takes no long integer."""
    return torch.load(file, map_location, weights_only=False)


def test_deep_shared_and_huge_objects_are_saved_and_proved(tmp_path):
    (log,) = run_ranks(with_large_objects, 1, tmp_path, deadline=60)
    assert not [line for line in log if line.startswith("WARNING")]
    assert "Not compared" not in log[-1]


def trained(backend, folder, build, background=None, resume=None):
    """The values after four steps. `background` is None for a stock Trainer."""
    arguments = new_arguments(backend, folder, max_steps=4, save_steps=2)
    torch.manual_seed(0)
    model, rows = build(), [{"input_ids": data.sample(index), "labels": data.sample(index)} for index in range(16)]
    callbacks = [] if background is None else [CheckpointCallback(background=background)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    return {name: values_of(tensor) for name, tensor in model.state_dict().items()}


def transformer_with(kind, tensors):
    model = jobs.new_model(kind)
    for name in tensors:
        model.model.register_buffer(name, TENSORS[name]())
    return model


def under_trainer(backend, folder, build):
    expected = trained(backend, folder / "None", build)
    for background in (None, False, True):
        run = folder / str(background)
        if background is not None:
            assert trained(backend, run, build, background) == expected
        assert accel_ckpt.verify(run / "checkpoint-2").ok
        assert accel_ckpt.diff(*(next(at.glob("checkpoint-2/*.safetensors")) for at in (run, folder / "None"))).equal
        assert trained(backend, folder / f"after {background}", build, False, str(run / "checkpoint-2")) == expected


@pytest.mark.parametrize(
    ("backend", "kind", "tensors"),
    [
        pytest.param("single", "llama", IN_SAFETENSORS, marks=needs_newer_dtypes),
        ("single", "lora", ["coo", "qint8", "bits8"]),
        pytest.param("zero2", "lora", ["bits8"], marks=pytest.mark.wider),
    ],
)
def test_trainer_goes_on_as_an_unbroken_stock_run(tmp_path, backend, kind, tensors):
    run_ranks(under_trainer, 1, backend, tmp_path, partial(transformer_with, kind, tensors), deadline=60)
