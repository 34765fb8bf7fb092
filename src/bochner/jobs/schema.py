"""The JSON Schema of job files, for editors. It is made from the very declarations that validate them."""

from functools import cache
from typing import Any

import docstring_parser
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit

from bochner.data.config import ModelConfig
from bochner.docstrings import get_parameter_descriptions
from bochner.jobs.spec import Job
from bochner.models.registry import MODELS, get_model_class
from bochner.validation import get_option_specs


class _JsonOnlySchemaGenerator(GenerateJsonSchema):
    """Leaves out the choices that YAML cannot express, such as a callable kernel."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Any:
        raise PydanticOmit


@cache
def get_field_descriptions(cls: Any) -> dict[str, str]:
    """The docstrings under the fields of a dataclass and of its bases."""
    if not cls.__module__.startswith("bochner"):
        return {}
    if issubclass(cls, ModelConfig):
        return get_parameter_descriptions(cls)
    inherited = {name: text for base in cls.__bases__ for name, text in get_field_descriptions(base).items()}
    entries = docstring_parser.parse_from_object(cls).params
    return inherited | {entry.arg_name: entry.description for entry in entries if entry.description}


def _build_class_schema(cls: Any, sections: dict[str, Any]) -> dict[str, Any]:
    """Adds the classes that it refers to to `sections`."""
    properties: dict[str, Any] = {}
    texts = get_field_descriptions(cls)
    for name, setting in get_option_specs(cls).items():
        if name == "callbacks":  # YAML cannot express functions
            continue
        if setting.nested_class:
            sections[setting.nested_class.__name__] = _build_class_schema(setting.nested_class, sections)
            one: dict[str, Any] = {"$ref": f"#/$defs/{setting.nested_class.__name__}"}
        else:
            one = setting.adapter.json_schema(schema_generator=_JsonOnlySchemaGenerator)
            one = _allow_numbers_as_strings(one["items"] if setting.is_list else one)
        schema = {"anyOf": [one, {"type": "array", "items": one}]} if setting.is_list else one
        properties[name] = schema | ({"description": texts[name]} if name in texts else {})
    required = [name for name, setting in get_option_specs(cls).items() if setting.required]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _allow_numbers_as_strings(schema: dict[str, Any]) -> dict[str, Any]:
    """A number is taken for text, as in `missing: -999`."""
    return {"type": ["string", "number"]} if schema == {"type": "string"} else schema


def _build_parameters_schema(model: str) -> dict[str, Any]:
    """Those of its classifier and its regressor together."""
    schemas = [_build_class_schema(get_model_class(model, task).config_class, {}) for task in MODELS[model]]
    properties = {name: schema for own in reversed(schemas) for name, schema in own["properties"].items()}
    params = schemas[0] | {"properties": properties}
    return {"if": {"properties": {"model": {"const": model}}}, "then": {"properties": {"params": params}}}


def build_job_schema() -> dict[str, Any]:
    sections: dict[str, Any] = {}
    job = _build_class_schema(Job, sections)
    sections["TrainStep"]["properties"]["model"]["enum"] = list(MODELS)
    sections["TrainStep"]["allOf"] = [_build_parameters_schema(name) for name in MODELS]
    job["dependentRequired"] = {"ingest": ["store"], "train": ["store"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Bochner job", **job, "$defs": sections}
