"""What a save records about its models beside the libraries' own files."""

from accel_ckpt.errors import as_damage
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.view import Groups

DIGESTS = "run_state/digests.json"
REST = "run_state/rest.pt"
PARAMETERS, FINGERPRINT = "parameters.json", "fingerprint.json"
STORED_PLAN = "export_plan.json"
"""These three lie in a model's info folder."""
ADAPTERS = "diffusers_adapters.json"
"""Beside the config of a diffusers model's base."""
Fingerprint = dict[str, tuple[str, int]]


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
