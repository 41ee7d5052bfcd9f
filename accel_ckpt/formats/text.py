"""Small text files, read as editors save them: with a byte-order mark, in UTF-16, or with CRLF."""

import json
from typing import Any

from ..errors import damaged, expecting
from ..location import Location
from . import limits
from .impostors import refuse_impostor


def read_text(file: Location) -> str:
    size = file.size()
    limits.enforce(file, "bytes of text", size, limits.JSON_BYTES)
    content = file.read(0, size)
    with expecting("text", file):
        return content.decode(json.detect_encoding(content))


def read_json(file: Location) -> dict[str, Any]:
    refuse_impostor(file)
    with expecting("valid JSON", file):
        value = json.loads(read_text(file))
    if not isinstance(value, dict):
        raise damaged(file, "is not a JSON object")
    return value
