"""What a failed write or download leaves in a file's place, whatever format it should have had."""

import re

from accel_ckpt.errors import damaged, size_text
from accel_ckpt.location import Location

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)", re.IGNORECASE)


def refuse_placeholder(file: Location) -> None:
    """Raises if the file is empty, zeroed, a git-lfs pointer or a web page."""
    size = file.size()
    head = file.read(0, min(size, 256))
    if not head:
        why = "The write or a later copy never began; a full disk does that."
        raise damaged(file, "is empty", f"{why} Copy it again, or use another checkpoint.")
    if head.startswith(b"version https://git-lfs"):
        raise damaged(file, "is a git-lfs pointer, not the file that it stands for", "Run `git lfs pull` beside it.")
    if _WEB_PAGE.match(head):
        advice = "The server sent a login or error page. Download it again from the raw file's address."
        raise damaged(file, "is a web page, not a checkpoint file", advice)
    if not any(head[:16]):
        whole = all(bytes(block).count(0) == len(block) for block in file.blocks())
        raise damaged(file, f"is zeroed: all its {size_text(size)} are zeros" if whole else "is zeroed at its start")
