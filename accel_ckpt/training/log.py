"""The logger `accel_ckpt`. It prints to stderr unless the script has set up logging, so that no warning is lost."""

import logging

from accel_ckpt.errors import escape

logger = logging.getLogger("accel_ckpt")


class _UnlessConfigured(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            super().emit(record)


def _as_text(record: logging.LogRecord) -> bool:
    """Escapes control characters, which a folder's name may hold and a terminal would act on."""
    record.msg = "\n".join(map(escape, str(record.msg).split("\n")))
    return True


logger.addFilter(_as_text)
_handler = _UnlessConfigured()
_handler.setFormatter(logging.Formatter("%(asctime)s [accel_ckpt] %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
logger.addHandler(_handler)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class WarnOnce:
    """Logs a warning only the first time that it is given that `topic`, which is by default the message itself."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            logger.warning(message)
