"""`--merge-lora`: finds an adapter's base and architecture, and gives the plan of the merged model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from accel_ckpt.checkpoint.companions import TOKENIZER_CONFIG
from accel_ckpt.checkpoint.configs import Configs, folder_at_hand
from accel_ckpt.dtypes import is_castable
from accel_ckpt.errors import CheckpointError, UnsupportedError, escape, first_few, needing_packages
from accel_ckpt.export.config_changes import with_changes
from accel_ckpt.export.lora.adapter import Adapter, read_adapter
from accel_ckpt.export.lora.architecture import Architecture, Misfit, named_architecture
from accel_ckpt.export.lora.base import Base, open_base
from accel_ckpt.export.lora.model import MergedModel
from accel_ckpt.export.lora.output import output_of
from accel_ckpt.export.lora.settings import changes_the_base
from accel_ckpt.export.lora.tensors import Cache
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.store.remote.addresses import Address, is_url
from accel_ckpt.view import ModelView

_QUANTIZATION = "quantization_config"


@dataclass
class Merger:
    """Merges adapters into their base. For several checkpoints of one run, it opens and checks that base once."""

    given_base: Address | None
    dtype: str | None
    from_masters: bool
    _bases: dict[object, Base] = field(default_factory=dict)
    _cache: Cache = field(default_factory=Cache)

    def merge(
        self, origin: Origin, view: ModelView, configs: Configs, notes: list[str]
    ) -> tuple[ExportPlan, ModelView]:
        """A plan, and the view to apply it to. Weights that change are float32 in it, as master weights are."""
        adapter = read_adapter(origin, view, configs, self.from_masters, notes)
        config = configs.model
        if config and config.get(_QUANTIZATION):
            if self.given_base is None:
                raise adapter.settings.refusal("it trained on a quantized base", "Give --base the unquantized model.")
            adapter = _without_quantized(adapter)
            config = {key: value for key, value in config.items() if key != _QUANTIZATION}
            notes.append("The adapter trained on a quantized base, so the merged model's outputs differ a little.")
        base = self._base_of(adapter, configs, notes)
        if config and base.config and not base.config.get(_QUANTIZATION):
            config = with_changes(base.config, base.config, config)
        model = self._first_fit(adapter, base, config or base.config)
        notes.append(model.prove_base())
        named = first_few((config or base.config or {}).get("architectures") or ())
        if named and named != model.architecture.name:
            notes.append(f"The adapter is for a {escape(model.architecture.name)}, so that is written, not a {named}.")
        return output_of(model, configs, self.dtype, notes)

    def _first_fit(self, adapter: Adapter, base: Base, config: dict[str, Any] | None) -> MergedModel:
        faults = list[str]()
        for architecture in _architectures(config, base, adapter, faults):
            try:
                return MergedModel(adapter, base, architecture, self._cache)
            except Misfit as misfit:
                faults.append(f"for a {escape(architecture.name)}, {misfit}")
        raise adapter.settings.refusal(faults[0], f"Check that {escape(base.name)} is its base, or give --base.")

    def _base_of(self, adapter: Adapter, configs: Configs, notes: list[str]) -> Base:
        settings, given = adapter.settings, self.given_base
        if changes_the_base(settings.values) and not (adapter.holds_base or (given and adapter.fingerprint)):
            raise settings.refusal(
                f"init_lora_weights='{escape(settings.get('init_lora_weights'))}' changed the base, "
                "and the checkpoint does not hold that base",
                "Load and merge it with PEFT, or save it with path_initial_model_for_weight_conversion.",
            )
        named = str(settings.get("base_model_name_or_path") or "")
        if is_url(named):  # A checkpoint does not choose the servers that we ask.
            named = ""
        if given is None and adapter.holds_base:
            return self._base_in_checkpoint(named, settings.get("revision"), configs, notes)
        if not (given or named):
            raise settings.refusal("its config names no base", "Give --base the model's folder or Hub name.")
        revision = settings.get("revision") if given in (None, named) else None
        return self._open(given or named, revision, with_weights=True)

    def _base_in_checkpoint(self, named: str, revision: str | None, configs: Configs, notes: list[str]) -> Base:
        """The checkpoint has the weights. The named base adds its files, and is fetched only if those are needed."""
        label = "the base in the checkpoint"
        has_own_files = configs.model and TOKENIZER_CONFIG in configs.files
        source = folder_at_hand(named) if named and has_own_files else named
        if source:
            try:
                return replace(self._open(source, revision, with_weights=False), name=label)
            except CheckpointError as error:
                notes.append(f"The config and tokenizer of the base were not found. {error}")
        return Base(label)

    def _open(self, source: Address, revision: str | None, with_weights: bool) -> Base:
        key = source, revision, with_weights
        if key not in self._bases:
            self._bases[key] = open_base(source, revision, with_weights)
        return self._bases[key]


def _architectures(
    config: dict[str, Any] | None, base: Base, adapter: Adapter, faults: list[str]
) -> Iterator[Architecture]:
    """The likeliest first. transformers is imported only once the one that needs no library has failed."""
    if architecture := named_architecture(config, base.weights, adapter):
        yield architecture
    if config:
        try:
            with needing_packages("Merging into this model"):
                from accel_ckpt.export.hf.adapted_models import built_architectures  # Seconds of imports.

            yield from built_architectures(config, base.weights, adapter)
        except UnsupportedError as error:
            faults.append(str(error).removesuffix("."))
    faults.append("its base's config names no architecture that transformers has")


def _without_quantized(adapter: Adapter) -> Adapter:
    """Drops the quantized modules, so that the given base replaces them. Nothing can show that it is the right one."""

    def module_of(name: str) -> str:
        return name.partition(".weight")[0] if ".weight" in name else name.rpartition(".")[0]

    quantized = {module_of(name) for name, tensor in adapter.weights.items() if not is_castable(tensor.dtype)}
    kept = {n: tensor for n, tensor in adapter.weights.items() if n.endswith(".bias") or module_of(n) not in quantized}
    return replace(adapter, weights=kept, holds_base=False, fingerprint={})
