"""What a save records about its models beside the libraries' own files."""

from typing import NamedTuple

from accel_ckpt.errors import as_damage
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.view import Groups

DIGESTS = "run_state/digests.json"
REST = "run_state/rest.pt"
BASES = "run_state/bases.json"
PARAMETERS, FINGERPRINT = "parameters.json", "fingerprint.json"
STORED_PLAN = "export_plan.json"
"""These three files lie in `model_info/<model>/`."""
ADAPTERS = "diffusers_adapters.json"
"""It lies beside the config of a diffusers model's base."""
Fingerprint = dict[str, tuple[str, int]]


class BaseSamples(NamedTuple):
    """Samples of the frozen weights that were left out of a trained model's files."""

    values: dict[str, list[float]]
    """A few elements of each weight, from when training began."""
    has_changed: bool
    """Whether the job had changed any by the save."""


def read_base_samples(folder: Location, model: str) -> BaseSamples | None:
    """None if the save kept none."""
    if not (folder / BASES).is_file():
        return None
    with as_damage("a list of samples", folder / BASES):
        saved = read_json(folder / BASES)
        return BaseSamples(**saved[model]) if model in saved else None


def read_parameters(info: Location | None) -> tuple[dict[str, str], Groups]:
    """A model's ties and its optimizer's groups, which some formats do not name. Empty if the save listed none."""
    if info is None or not (info / PARAMETERS).is_file():
        return {}, []
    with as_damage("a list of parameters", info / PARAMETERS):
        listed = read_json(info / PARAMETERS)
        return dict(listed["ties"]), listed["groups"]


def read_fingerprint(info: Location | None) -> Fingerprint:
    """Each frozen tensor's dtype and CRC. Empty if the save kept none."""
    if info is None or not (info / FINGERPRINT).is_file():
        return {}
    with as_damage("a fingerprint", info / FINGERPRINT):
        return {name: (str(dtype), int(crc)) for name, (dtype, crc) in read_json(info / FINGERPRINT).items()}
