from collections.abc import Sequence

_MAX_LISTED = 50


class InputError(ValueError):
    """The user's data or settings are invalid. The CLI prints the message without a traceback."""


def format_list(lines: Sequence[str], heading: str) -> str:
    overflow = [f"and {len(lines) - _MAX_LISTED:,} more"] if len(lines) > _MAX_LISTED else []
    return "\n  ".join([f"{heading} ({len(lines):,}):", *lines[:_MAX_LISTED], *overflow])


def raise_if_any(errors: Sequence[str], heading: str, hint: str = "") -> None:
    """Raise one ``InputError`` that lists all ``errors``, so that the user can fix them in one pass."""
    if errors:
        raise InputError(f"{format_list(errors, heading)}\n{hint}".strip())
