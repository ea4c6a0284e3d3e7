"""The errors that Chervil raises, and a helper for their messages."""

from collections.abc import Iterable


class ChervilError(Exception):
    """Base of every error that Chervil raises on purpose."""


class ModelError(ChervilError):
    """The model is missing, damaged or inconsistent."""


class UnsupportedError(ChervilError):
    """The model or option is valid, but Chervil cannot run it."""


class InputError(ChervilError):
    """An input or option does not fit the model."""


class DeviceError(ChervilError):
    """The device is missing, or lacks what the run needs."""


def listed(items: Iterable[str], limit: int = 8) -> str:
    texts = list(items)
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")
