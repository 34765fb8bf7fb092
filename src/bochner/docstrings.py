"""Assembles numpydoc docstrings from descriptions that are written once."""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import MISSING, field, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

_SECTION_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_SHARED_ARGUMENTS = {
    "X": "array, frame, Dask collection or Split of shape (rows, features): Frames are matched by column name.",
    "y": "array-like of shape (rows,) or (rows, targets), default=None: The targets. A store's split has its own.",
    "sample_weight": "array-like of shape (rows,), default=None: The weight of each row.",
    "overwrite": "bool, default=False: Whether to replace an existing output.",
    "job": "str, path or mapping: A job file, or its content.",
    "job_id": "str: The id that `run` or `submit` returned.",
    "runs": "str or path, default=None: Where the run directories are. By default the job's own, or ./runs.",
    "scheduler": "dict: `scheduler` or `scheduler_file`, and the TLS options. By default the active Dask client.",
    "model": "estimator: A fitted model.",
    "models": "estimator, list or dict by name: Fitted models.",
    "rows": "int: The size of the sample that is drawn.",
    "random_state": "int, default=0: The seed.",
}


def parameter[T](default: T, description: str = "") -> T:
    """A field of a configuration. Without `description`, it has that of the field that it overrides."""
    return field(default=default, metadata={"description": description})


def get_parameter_descriptions(config_class: type) -> dict[str, str]:
    declared = (
        item for base in config_class.__mro__[::-1] for item in getattr(base, "__dataclass_fields__", {}).values()
    )
    return {item.name: text for item in declared if (text := item.metadata.get("description"))}


def _format_type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin is Literal:
        return "{" + ", ".join(map(repr, arguments)) + "}"
    if origin in (Union, UnionType):
        return " or ".join(_format_type(item) for item in arguments if item is not NoneType)
    if origin in (list, tuple):
        return f"{origin.__name__} of {_format_type(arguments[0])}"
    return str((origin or hint).__name__).replace("Callable", "callable").replace("Any", "object")


def _format_entry(name: str, kind: str, description: str) -> str:
    return f"{name} : {kind}\n" + textwrap.fill(description, 110, initial_indent="    ", subsequent_indent="    ")


def split_sections(docstring: str | None) -> dict[str, str]:
    """The text under each heading. The summary has the key ""."""
    parts = ["", *_SECTION_HEADING.split(inspect.cleandoc(docstring or ""))]
    return {heading: text.strip() for heading, text in zip(parts[::2], parts[1::2], strict=True)}


def _join_sections(sections: dict[str, str]) -> str:
    return "\n\n".join(f"{title}\n{'-' * len(title)}\n{text}".lstrip() for title, text in sections.items() if text)


def build_class_docstring(cls: type, config_class: type) -> str:
    """That of `cls`, with the parameters of `config_class`, and the fitted attributes of its base classes too."""
    own, descriptions = split_sections(cls.__doc__), get_parameter_descriptions(config_class)
    parameters = [
        _format_entry(
            item.name, f"{_format_type(item.type)}, default={item.default!r}", descriptions.get(item.name, "")
        )
        for item in fields(config_class)
        if item.default is not MISSING
    ]
    bases = [base for base in cls.__mro__ if base is cls or base.__module__.startswith("bochner.")]
    attributes = filter(None, (split_sections(base.__doc__).get("Attributes") for base in bases))
    sections = {"": own.pop(""), "Parameters": "\n".join(parameters), "Attributes": "\n".join(attributes)}
    return _join_sections(sections | {title: text for title, text in own.items() if title != "Attributes"})


def document[Function: Callable[..., Any]](returns: str = "", **arguments: str) -> Callable[[Function], Function]:
    """Add the Parameters and Returns sections. Each value is `type: description`; common arguments need none."""

    def add_sections(function: Function) -> Function:
        own, texts = split_sections(function.__doc__), _SHARED_ARGUMENTS | arguments
        entries = [
            _format_entry("**" * (item.kind is item.VAR_KEYWORD) + name, *texts[name].split(": ", 1))
            for name, item in inspect.signature(function).parameters.items()
            if name != "self"
        ]
        result = _format_entry("", *returns.split(": ", 1)).removeprefix(" : ") if returns else ""
        function.__doc__ = _join_sections({"": own.pop(""), "Parameters": "\n".join(entries), "Returns": result} | own)
        return function

    return add_sections
