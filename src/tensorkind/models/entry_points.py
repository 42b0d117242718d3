"""Finds plug-ins. Reading entry points opens a file of every installed package, so it is done only when needed."""

from typing import Protocol

from tensorkind.errors import ModelError


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def names_in(group: str) -> list[str]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group=group).names)


def load[Record: _Named](group: str, name: str, kind: type[Record]) -> Record | None:
    """Only the plug-in of that name is imported, so a broken one harms no other."""
    from importlib.metadata import entry_points

    entries = entry_points(group=group, name=name)
    values = sorted({entry.value for entry in entries})
    if len(values) > 1:
        raise ModelError(f"The plug-ins {' and '.join(values)} both claim the name {name!r}. Uninstall one.")
    if not values:
        return None
    subject = f"The plug-in {name!r} ({values[0]})"
    try:
        record = entries[name].load()
    except Exception as error:  # whatever its own code raises
        raise ModelError(f"{subject} cannot be loaded: {type(error).__name__}: {error}") from None
    if not isinstance(record, kind) or record.name != name:
        raise ModelError(f"{subject} should be a tensorkind.plugins.{kind.__name__} named {name!r}.")
    return record
