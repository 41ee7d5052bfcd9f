"""Small text files, read as editors save them: with a byte-order mark, in UTF-16, or with CRLF."""

import json
from typing import Any

from accel_ckpt.errors import as_damage, damaged
from accel_ckpt.formats import limits
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.location import Location


def read_text(file: Location) -> str:
    """The size limit is high, because Trainer's log and our own manifests grow with a run."""
    size = file.size()
    limits.enforce(file, "bytes of text", size, limits.TEXT_BYTES)
    content = file.read(0, size)
    with as_damage("text", file):
        return content.decode(json.detect_encoding(content))


def read_json(file: Location) -> dict[str, Any]:
    refuse_placeholder(file)
    with as_damage("valid JSON", file):
        value = json.loads(read_text(file))
    if not isinstance(value, dict):
        raise damaged(file, "is not a JSON object")
    return value
