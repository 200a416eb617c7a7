"""Says at import time what is wrong with the installed trainer, and not at the first save."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(extra: str) -> Iterator[None]:
    """Wrap the imports of a trainer, so that their failure names the extra to install."""
    try:
        yield
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError):
            advice = (
                f"Install shardfmt's `{extra}` extra: pip install '.[{extra}]' in shardfmt's source folder"
            )
        else:
            advice = "It is installed, but broken or another version; docs/trainers.md lists those that work"
        raise ImportError(
            f"shardfmt.integrations.{extra} cannot import its trainer: {error}. {advice}", name=error.name
        ) from error


def require_hooks(trainer: object, hooks: list[str], tested: str) -> None:
    """Raise ImportError unless `trainer`, a class or an instance, has all that an integration relies on.

    Most of these are private to their trainer. If one were renamed, our override would never run, and the
    trainer would save only a part of its state, or resume without it.
    """
    missing = [hook for hook in hooks if not hasattr(trainer, hook)]
    if missing:
        kind = trainer if isinstance(trainer, type) else type(trainer)
        raise ImportError(
            f"the installed {kind.__qualname__} lacks {', '.join(missing)}, which shardfmt "
            f"needs to save and resume it. Install a version that is known to work: {tested}"
        )
