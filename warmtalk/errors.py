"""The errors meant for users. Each message is one sentence that names the cause."""


class WarmtalkError(Exception):
    """Something went wrong that the user can act on."""


class InputError(WarmtalkError, ValueError):
    """A file or a setting cannot be used. Raised before any GPU work.

    `field` names the setting or input at fault, such as "steps" or "audio", so that a form can point at it.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # pickled with the instance's __dict__


class WeightsError(WarmtalkError):
    """A model file is missing, damaged, or does not fit the others."""


class UnavailableError(WarmtalkError):
    """A backend, attention or kernel that was asked for cannot run on this machine."""


class QueueFullError(UnavailableError):
    """A server has no room for another job until one ends."""


class GenerationError(WarmtalkError):
    """A job failed after it had started."""


def abbreviate(names: list[str], limit: int = 3) -> str:
    """A list short enough for one line."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def describe(error: BaseException) -> str:
    """An unexpected error's type and first line."""
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].rstrip(". :")
