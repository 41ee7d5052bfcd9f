"""A DeepSpeed tag folder as a view of the model before it was split."""

from functools import cached_property, partial

from accel_ckpt.errors import Problem, as_damage, escape
from accel_ckpt.formats.names import STATE_FILE
from accel_ckpt.formats.reader import Reader
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.zero import autotp
from accel_ckpt.formats.zero.experts import Experts
from accel_ckpt.formats.zero.files import MODEL_STATES, ZeroFiles
from accel_ckpt.formats.zero.join import Place, join_views, whole
from accel_ckpt.formats.zero.nvme import SWAP_SUFFIX
from accel_ckpt.formats.zero.parallel import SWAP_FOLDER, signs_in, unknown_variant
from accel_ckpt.formats.zero.partitions import read_part
from accel_ckpt.formats.zero.pipeline import add_layers
from accel_ckpt.location import Location, read_ahead
from accel_ckpt.tiles import Placement
from accel_ckpt.view import Groups, ModelView


class ZeroReader(Reader):
    PARTS = STATE_FILE

    @classmethod
    def detect(cls, location: Location) -> bool:
        return super().detect(location) or (location.is_dir() and bool(signs_in(location.names())))

    @cached_property
    def shards(self) -> ZeroFiles:
        read_ahead(read_torch_file, [self.location / n for n in self.location.names() if n.endswith("_states.pt")])
        return ZeroFiles(self.location)

    def view(self, groups: Groups | None = None) -> ModelView:
        return read_zero(self.shards, groups)

    def problems(self) -> list[Problem]:
        return self.shards.problems()

    def files(self) -> list[Location]:
        names = [name for name in self.location.names() if name.endswith("_states.pt") and not name.startswith(".")]
        swapped = (self.location / SWAP_FOLDER).files()
        names += [f"{SWAP_FOLDER}/{name}" for name in swapped if name.endswith(SWAP_SUFFIX)]
        return [self.location / name for name in names]


def read_zero(files: ZeroFiles, groups: Groups | None = None) -> ModelView:
    """`groups` names the optimizer's parameters, which a stage 0 checkpoint does not."""
    files.require_known_layout()
    if not files.layout.is_split:
        return read_part(files, groups)
    with as_damage(MODEL_STATES, files.model_file(0)):
        if files.layout.pipeline is None:
            view = _read_stage(files.parts, groups)
        else:
            view, _ = _read_pipeline(files)
        view.ranks *= len(files.parts)
        return view


def tied_layers_without_a_file(files: ZeroFiles) -> list[str]:
    """For a warning. This need not be damage: DeepSpeed writes no file for a tied layer that has a `forward_fn`."""
    return [] if files.layout.pipeline is None else _read_pipeline(files)[1]


def _read_pipeline(files: ZeroFiles) -> tuple[ModelView, list[str]]:
    """The view of all stages, and the tied modules that have no layer file."""
    stages = [_read_stage([part], None) for part in files.parts]
    view = _join(files, [(stage, partial(_unsplit, stage)) for stage in stages])
    if files.model_state["module"] is not None:
        return view, []
    return view, add_layers(view, files)


def _read_stage(parts: list[ZeroFiles], groups: Groups | None) -> ModelView:
    files = parts[0]
    experts = Experts(parts) if files.model_state.get("num_experts") else None
    views = [read_part(part, None if experts else groups, without=experts or ()) for part in parts]
    view = views[0]
    if len(views) > 1:
        places = autotp.placements(files, views)
        view = _join(files, [(own, partial(_place_on, places, rank)) for rank, own in enumerate(views)])
    return experts.added_to(view) if experts else view


def _place_on(places: dict[str, list[Placement]], rank: int, name: str) -> Placement:
    return places[name][rank]


def _unsplit(view: ModelView, name: str) -> Placement:
    return whole(view.weights[name])


def _join(files: ZeroFiles, parts: list[tuple[ModelView, Place]]) -> ModelView:
    try:
        return join_views(parts)
    except ValueError as error:
        raise unknown_variant(files.folder, str(files.layout), escape(error)) from error
