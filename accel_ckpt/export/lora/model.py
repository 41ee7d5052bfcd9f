"""An adapter and its base as the weights of one model."""

from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.errors import escape, first_few
from accel_ckpt.export.hf.decoders import without_stale_buffers
from accel_ckpt.export.hf.fit import same_values
from accel_ckpt.export.lora.adapter import Adapter
from accel_ckpt.export.lora.architecture import Architecture, Misfit
from accel_ckpt.export.lora.base import Base
from accel_ckpt.export.lora.layers import Layers
from accel_ckpt.export.lora.tensors import Cache
from accel_ckpt.export.lora.ties import families_of, share_tied
from accel_ckpt.formats.records import checking
from accel_ckpt.view import Weights


class MergedModel:
    """Raises Misfit unless the adapter and the base make up the whole of this architecture."""

    def __init__(self, adapter: Adapter, base: Base, architecture: Architecture, cache: Cache) -> None:
        self.adapter, self.base, self.architecture = adapter, base, architecture
        index = architecture.plan.index
        held = without_stale_buffers(adapter.weights)
        self.frozen, self.families = share_tied(architecture.base if base.weights else held, families_of(index))
        self._held = share_tied(held, self.families)[0]
        own = self._trained_of_held() if adapter.holds_base and base.weights else self._held
        self._before = self.frozen | own
        if unused := [name for name in own | adapter.copies if name not in index.shapes]:
            raise Misfit(f"the checkpoint has {first_few(unused)}, which the model lacks")
        layers = Layers(adapter, architecture, self._before, cache)
        changed = layers.merged()
        changed |= {f"{module}.weight": layers.with_tokens(f"{module}.weight", module) for module in adapter.tokens}
        if twice := [name for name in changed if name in adapter.copies]:
            raise adapter.settings.refusal(f"it has both a copy of {first_few(twice)} and an update for it")
        self.changed = changed | adapter.copies
        for family in self.families:
            self.changed |= self._followers(family, layers)
        self.weights = self._before | self.changed
        self._require_whole()

    def _trained_of_held(self) -> Weights:
        """The checkpoint's weights that override the given base's. Its frozen ones serve only to check that base."""
        adapter, vocabulary = self.adapter, self.vocabulary
        trained = {id(self._held[name]) for name in adapter.may_have_changed if name in self._held}

        def is_own(name: str) -> bool:
            tensor, frozen = self._held[name], self.frozen.get(name)
            is_bias = name.endswith("bias") and adapter.settings.get("bias") not in (None, "none")
            if frozen is None:
                return name in self.architecture.plan.index.shapes
            is_resized = tensor.shape[:1] == (vocabulary,) and frozen.shape[:1] != (vocabulary,)
            return id(tensor) in trained or is_bias or is_resized

        return {name: tensor for name, tensor in self._held.items() if is_own(name)}

    @property
    def vocabulary(self) -> int | None:
        config = self.architecture.config or {}
        size = self.architecture.plan.index.shapes.get(self.architecture.embedding or "", ())[:1]
        return size[0] if size else config.get("vocab_size")

    def _followers(self, family: list[str], layers: Layers) -> Weights:
        """The tied names that PEFT changes along with another, though it saves that change only once."""
        adapter, embedding = self.adapter, self.architecture.embedding or ""
        changed = [name for name in family if name in self.changed]
        others = [name for name in family if name not in self.changed]
        if embedding in family and (module := embedding.removesuffix(".weight")) in adapter.tokens:
            if mixed := [name for name in changed if name.removesuffix(".weight") not in adapter.tokens]:
                raise adapter.settings.refusal(f"{first_few(mixed)} has both trainable tokens and other changes")
            return {name: layers.with_tokens(name, module) for name in others}
        if changed and adapter.settings.get("ensure_weight_tying"):
            return dict.fromkeys(others, self.changed[changed[0]])
        return {}

    def _require_whole(self) -> None:
        architecture, weights, settings = self.architecture, self.weights, self.adapter.settings
        shapes, needed = architecture.plan.index.shapes, architecture.plan.sources
        if lacking := [name for name in needed if name not in weights and name not in architecture.optional]:
            raise Misfit(f"neither the checkpoint nor the base has {first_few(lacking)}")
        if other := [name for name in shapes if name in weights and weights[name].shape != shapes[name]]:
            raise Misfit(first_few(f"{n} is {list(weights[n].shape)}, not {list(shapes[n])}" for n in other))
        if unsaved := [name for name in needed if settings.is_copied(name) and name not in self.changed]:
            raise Misfit(f"the adapter lacks {first_few(unsaved)}, which are among its modules_to_save")
        config = architecture.config or {}
        may_tie = config.get("tie_word_embeddings", True) or config.get("is_encoder_decoder")
        if may_tie and not architecture.knows_ties:
            tables = [name for name in self.changed if weights[name].shape[:1] == (self.vocabulary,)]
            if tables or any(name in self.changed for family in self.families for name in family):
                raise Misfit("the adapter changes embeddings that may be tied, which only the model's code can tell")

    def prove_base(self) -> str:
        """Raises if the checkpoint shows that the adapter trained on another base. Returns a note."""
        adapter, base, shapes = self.adapter, self.base, self.architecture.plan.index.shapes
        if not base.weights:
            return "The adapter was merged into the base that the checkpoint holds."
        # What a copy replaces need not be the base's: a new head starts at random.
        in_use = {id(tensor) for name, tensor in self._before.items() if name not in adapter.copies}
        frozen = {n: t for n, t in self._before.items() if id(t) in in_use and t is not self._held.get(n)}
        advice = "To merge it into this one all the same, convert it without --merge-lora and merge the result."
        if adapter.holds_base:
            known = [name for name in frozen if name in self._held]
            with checking(tensor for name in known for tensor in (self._held[name], frozen[name])):
                differing = [name for name in known if not same_values(self._held[name], frozen[name])]
            advice = f"Drop --base, since the checkpoint holds its own. {advice}"
        else:
            listed = [n for n, (dtype, _) in adapter.fingerprint.items() if dtype in BY_NAME]
            known = [name for name in listed if name in frozen]
            differing = base.differing({name: frozen[name] for name in known}, adapter.fingerprint)
            differing += [name for name in listed if name not in shapes and name.endswith((".weight", ".bias"))]
            advice = f"Give --base the right one. {advice}"
        if differing:
            cause = f"{escape(base.name)} is not the base that it trained on: it differs in {first_few(differing)}"
            raise adapter.settings.refusal(cause, advice)
        proof = f"{len(known)} of its tensors were checked" if known else "The checkpoint has no fingerprint of it"
        return f"The adapter was merged into {escape(base.name)}. {proof}."
