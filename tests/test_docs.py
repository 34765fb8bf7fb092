import doctest
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from board.cases import CASES

import bochner
from bochner.cli.main import app
from bochner.docstrings import split_sections
from bochner.jobs.checks import check_settings
from bochner.jobs.spec import read_job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = [ROOT / "CONTRIBUTING.md", ROOT / "cluster" / "README.md"]


def collect_code_blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(code, id=page.name) for page in PAGES for code in pattern.findall(page.read_text("utf-8"))]


@pytest.mark.parametrize("code", collect_code_blocks("python"))
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("text", collect_code_blocks("yaml"))
def test_job_examples_are_valid(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    check_settings(job := read_job(tmp_path / "job.yaml"))
    assert job.train or job.ingest or job.apply


@pytest.mark.parametrize("name", [name for name in bochner.__all__ if not name.endswith("Error")])
def test_docstring_examples_give_their_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"bochner": bochner, "np": np, "pd": pd}
    test = doctest.DocTestParser().get_doctest(getattr(bochner, name).__doc__, names, name, None, None)
    assert test.examples
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("name", [name for name in bochner.__all__ if hasattr(getattr(bochner, name), "fit")])
def test_estimators_describe_each_parameter_and_have_a_shallow_hierarchy(name):
    cls = getattr(bochner, name)
    described = re.findall(r"^(\w+) : .*\n    \S", split_sections(cls.__doc__)["Parameters"], re.MULTILINE)
    assert sorted(described) == sorted(cls().get_params())
    assert sum(base.__module__.startswith("bochner") for base in cls.__mro__) <= 4


@pytest.mark.parametrize("page, builder", [("reference", "build_reference"), ("attributes", "build_attribute_index")])
def test_the_generated_pages_are_current(page, builder):
    build_page = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))[builder]
    assert build_page() == (ROOT / "docs" / f"{page}.md").read_text("utf-8"), "run make generated"


def test_the_scoreboard_has_every_job_and_a_current_summary():
    cells = pd.read_csv(ROOT / "docs" / "scoreboard.csv")
    assert set(zip(cells.job, cells.input, strict=True)) == {(c.name, name) for c in CASES for name in c.inputs}
    script = runpy.run_path(str(ROOT / "docs" / "make_scoreboard.py"))
    assert script["format_summary"](script["load_cells"]()) in (ROOT / "docs" / "benchmarks.md").read_text("utf-8")


def test_the_headline_figures_are_those_of_the_benchmarks():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Headline figures")[2].partition("\n## ")[0]
    lines = (ROOT / "docs" / "benchmarks.md").read_text("utf-8").splitlines()
    figures = [set(re.findall(r"\d[\d.]*(?= s|%)", cell)) for cell in table.split("|")]
    assert sum(map(bool, figures)) >= 8
    for expected in filter(None, figures):
        assert any(expected <= set(re.findall(r"\d[\d.]*", line)) for line in lines)


@pytest.mark.parametrize("page", [*PAGES, *GUIDES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """By GitHub's rule for anchors. `make site` checks those of the site."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("script", collect_code_blocks("sh"))
def test_commands_in_the_manual_parse(script):
    for line in re.findall(r"^(?:\w+=\$\()?bochner ([^#)&\n]*)", script, re.MULTILINE):
        app.parse_args(shlex.split(line), exit_on_error=False)
