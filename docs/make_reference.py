"""Writes reference.md and attributes.md from the docstrings and the signatures: python docs/make_reference.py"""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import bochner
from bochner.data.options import (
    CommunityOptions,
    EdgeOptions,
    EvaluateOptions,
    ExplainOptions,
    IngestOptions,
    PredictOptions,
    ReadOptions,
)
from bochner.docstrings import split_sections
from bochner.engine.options import ClusterOptions
from bochner.jobs.schema import get_field_descriptions
from bochner.models.registry import MODELS
from bochner.report import plots
from bochner.store.dataset import Split
from bochner.tuning.options import TuneOptions

OPTIONS = {
    "Reading files": ReadOptions,
    "Ingesting": IngestOptions,
    "Evaluating": EvaluateOptions,
    "Predicting": PredictOptions,
    "Explaining": ExplainOptions,
    "Tuning": TuneOptions,
    "Reading edges": EdgeOptions,
    "Communities": CommunityOptions,
    "Clusters": ClusterOptions,
}


def format_call(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"`{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}`"


def parse_entries(text):
    """The heading and the description of each entry of a numpydoc section."""
    return [(head, " ".join(body.split())) for head, body in re.findall(r"^(\S.*)((?:\n +.*)*)", text, re.MULTILINE)]


def format_table(header, rows, owner, first_owners):
    """`rows` maps names to lines. A line that an earlier class has too is replaced by a link to that class."""
    lines, shared = [], {}
    for name, line in rows.items():
        if (first_owner := first_owners.setdefault(line, owner)) == owner:
            lines.append(line)
        else:
            shared.setdefault(first_owner, []).append(f"`{name}`")
    table = ["\n".join([f"| {' | '.join(header)} |", "| --- " * len(header) + "|", *lines])] if lines else []
    links = [f"{', '.join(names)} as in [{other}](#{other.lower()})" for other, names in shared.items()]
    return table + ([f"{header[0].capitalize()}s {'; '.join(links)}."] if links else [])


def format_returns(sections):
    return "".join(
        f" Returns {kind}: {text[0].lower()}{text[1:]}" for kind, text in parse_entries(sections.get("Returns", ""))
    )


def find_public_methods(cls):
    """Those with numpydoc sections, which Bochner defines."""
    methods = inspect.getmembers(cls, inspect.isfunction)
    documented = [(name, method) for name, method in methods if len(split_sections(inspect.getdoc(method))) > 1]
    return {
        name: method
        for name, method in documented
        if method.__module__.startswith("bochner") and is_available(cls, name)
    }


def is_available(cls, name):
    return (
        name == "predict_cluster"
        or (name == "predict_quantiles" and "quantiles" in cls().get_params())
        or not hasattr(cls, "fit")
        or hasattr(cls(), name)
    )


def format_entry(name, target, first_owners):
    sections, is_class = split_sections(inspect.getdoc(target)), inspect.isclass(target)
    parts = [f"### {name}", *([] if is_class else [format_call(name, target)]), sections[""] + format_returns(sections)]
    for title in ("Parameters", "Attributes"):
        entries = [(*head.split(" : ", 1), text) for head, text in parse_entries(sections.get(title, ""))]
        rows = {entry[0]: "| `{}` | {} | {} |".format(*entry) for entry in entries}
        parts += format_table((title[:-1].lower(), "type", "meaning"), rows, name, first_owners)
    rows = {}
    for method_name, method in find_public_methods(target).items() if is_class else ():
        own = split_sections(inspect.getdoc(method))
        rows[method_name] = f"| {format_call(method_name, method)} | {own['']}{format_returns(own)} |"
    parts += format_table(("method", "what it does"), rows, name, first_owners)
    if "Examples" in sections:
        parts.append(f"```pycon\n{sections['Examples']}\n```")
    return "\n\n".join(parts)


def format_option_table(title, cls):
    shared = get_field_descriptions(ReadOptions) if issubclass(cls, ReadOptions) and cls is not ReadOptions else {}
    lines = [f"| `{name}` | {text} |" for name, text in get_field_descriptions(cls).items() if name not in shared]
    intro = "Also those for reading files.\n\n" if shared else ""
    return "\n".join([f"### {title}\n\n{intro}| name | meaning |", "| --- | --- |", *lines])


def get_public_objects():
    """The most used models come first, so that the shared entries are listed under them."""
    names = [*(name for classes in MODELS.values() for name in classes.values()), *bochner.__all__]
    return {name: getattr(bochner, name) for name in names} | {"Split": Split}


def build_attribute_index():
    estimators = {name: cls for name, cls in get_public_objects().items() if hasattr(cls, "fit")}
    owners = defaultdict(list)
    for name, cls in estimators.items():
        for heading, text in parse_entries(split_sections(inspect.getdoc(cls))["Attributes"]):
            owners[heading.split(" : ")[0], text].append(f"[{name}](reference.md#{name.lower()})")
    rows = [
        f"| `{attribute}` | {text} | {'all' if len(links) == len(estimators) else ', '.join(links)} |"
        for (attribute, text), links in sorted(owners.items())
    ]
    introduction = "What an estimator holds after `fit`. Other attributes are internal."
    header = [
        "# Fitted attributes",
        "",
        introduction,
        "",
        "| attribute | meaning | estimators |",
        "| --- | --- | --- |",
    ]
    return "\n".join([*header, *rows, ""])


def build_reference():
    public = get_public_objects()
    drawn = {name: plot for name, plot in vars(plots).items() if hasattr(plot, "__wrapped__")}
    first_owners = {}
    parts = [
        "# Reference\n\nMade from the docstrings by `docs/make_reference.py`. `help(...)` also gives each method's "
        "parameters.\n"
        "The examples assume `import bochner, numpy as np, pandas as pd`.",
        "## Functions",
        *(format_entry(name, target, {}) for name, target in public.items() if not inspect.isclass(target)),
        "## Classes",
        *(format_entry(name, target, first_owners) for name, target in public.items() if inspect.isclass(target)),
        f"## bochner.report.plots\n\n{inspect.getdoc(plots)}",
        *(format_entry(name, plot, first_owners) for name, plot in drawn.items()),
        "## Options\n\nThe same names serve in Python and in job files, and with hyphens as flags.",
        *(format_option_table(title, cls) for title, cls in OPTIONS.items()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(build_reference(), "utf-8")
    Path(__file__).with_name("attributes.md").write_text(build_attribute_index(), "utf-8")
