"""Converting between instances and their stored names and fields, as `file_format.STORED_CLASSES` declares them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from bochner.errors import BochnerError, format_names
from bochner.serialization.file_format import STORED_CLASSES

_STORED_NAMES = {f"bochner.{entry.location}": name for name, entry in STORED_CLASSES.items()}
_third_party_classes: dict[str, type] = {}


@dataclass(frozen=True)
class FieldTable:
    """The parsed fields of one stored class."""

    attribute_names: dict[str, str]  # by stored name
    stored_names: dict[str, str]  # by attribute name
    required: frozenset[str]
    fitted: frozenset[str]

    def describe_mismatch(self, names: Collection[str]) -> str | None:
        """Name the unknown or missing fields among the stored `names`, if there are any."""
        if unknown := [name for name in names if name not in self.attribute_names]:
            return f"has the unknown fields {format_names(unknown)}"
        expected = self.required if self.fitted.isdisjoint(names) else self.required | self.fitted
        missing = expected.difference(names)
        return f"lacks the fields {format_names(sorted(missing))}" if missing else None


def _parse_fields(text: str) -> dict[str, str]:
    return {item.partition("=")[0]: item.rpartition("=")[2] for item in text.split()}


@cache
def get_field_table(stored_name: str) -> FieldTable:
    entry = STORED_CLASSES[stored_name]
    required, fitted, optional = map(_parse_fields, (entry.required, entry.fitted, entry.optional))
    names = required | fitted | optional
    return FieldTable(names, {value: key for key, value in names.items()}, frozenset(required), frozenset(fitted))


def _get_location(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def archived[T: type](cls: T) -> T:
    """Allow a class from outside Bochner in model files. Its name and attribute names are stored as they are."""
    previous = _third_party_classes.get(cls.__name__, cls)
    if cls.__name__ in STORED_CLASSES or _get_location(previous) != _get_location(cls):
        raise BochnerError(f"Model files already use the class name {cls.__name__!r}. Rename {_get_location(cls)}.")
    _third_party_classes[cls.__name__] = cls
    return cls


@cache
def import_stored_class(stored_name: str) -> type:
    module_name, _, class_name = STORED_CLASSES[stored_name].location.partition(":")
    return getattr(import_module(f"bochner.{module_name}"), class_name)


def without_caches(value: Any) -> dict[str, Any]:
    """The attributes that are saved. As `__getstate__`, it keeps the others from travelling to workers too."""
    cls = type(value)
    return {name: item for name, item in vars(value).items() if not isinstance(getattr(cls, name, 0), cached_property)}


def export_instance(instance: Any) -> tuple[str, dict[str, Any]]:
    """The stored name of the instance's class, and its attributes by stored name."""
    cls = type(instance)
    if _third_party_classes.get(cls.__name__) is cls:
        return cls.__name__, without_caches(instance)
    if (stored_name := _STORED_NAMES.get(_get_location(cls))) is None:
        raise BochnerError(f"Cannot save {instance!r}: Bochner's files hold numbers and text, never code.")
    table, attributes = get_field_table(stored_name), without_caches(instance)
    if unknown := [name for name in attributes if name not in table.stored_names]:
        raise BochnerError(f"Cannot save {cls.__name__}: the file format has no field for {format_names(unknown)}.")
    attributes = getattr(cls, "compact_stored_fields", dict)(attributes)
    fields = {table.stored_names[name]: value for name, value in attributes.items()}
    if mismatch := table.describe_mismatch(fields):
        raise BochnerError(f"Cannot save {cls.__name__}: it {mismatch}.")
    return stored_name, fields


def restore_instance(stored_name: str, fields: dict[str, Any], format_version: int) -> Any:
    """The inverse of `export_instance`. It calls no constructor. Raises `ValueError` for names outside the format."""
    if stored_name in _third_party_classes:
        cls, attributes = _third_party_classes[stored_name], fields
    elif stored_name in STORED_CLASSES:
        table = get_field_table(stored_name)
        if format_version == 1:
            fields = STORED_CLASSES[stored_name].defaults | fields
        if mismatch := table.describe_mismatch(fields):
            raise ValueError(f"its {stored_name} {mismatch}")
        cls, attributes = import_stored_class(stored_name), {table.attribute_names[k]: v for k, v in fields.items()}
        attributes = getattr(cls, "expand_stored_fields", dict)(attributes)
    else:
        raise ValueError(f"it names the unknown class {stored_name!r}; if that is your own class, import it first")
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance
