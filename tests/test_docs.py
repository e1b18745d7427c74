"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

import autocast
from autocast.cli import flags_of
from tests.support.commands import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL)


def examples(page):
    blocks = BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [b for b in blocks if b["language"] != "text" and not (b["note"] or "").startswith("not run")]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run_in_order(page, here):
    shutil.copytree(ROOT / "calib_samples", here / "calib_samples")
    for block in examples(page):
        if block["language"] == "python":
            exec(block["text"], {})
        elif block["language"] == "toml":
            Path(block["note"].removeprefix("file: ")).write_text(block["text"])
        else:
            for words in map(shlex.split, block["text"].replace("\\\n", " ").splitlines()):
                assert words[:2] == ["python", "-m"] and words[2] in ("autocast", "autocast.modelopt")
                ended = cli(*words[3:])
                assert ended.code == 0 and "FAILED" not in ended.out, ended


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_design_has_the_layers_that_are_checked_and_names_only_files_that_exist():
    text = (ROOT / "docs" / "design.md").read_text(encoding="utf-8")
    table = text.partition("| Layer | Job |")[2].partition("\n\n")[0].splitlines()[2:]
    described = [set(re.findall(r"`(\w+)", row.split("|")[1])) for row in table]
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    assert described == [set(re.findall(r"\w+", layer)) for layer in reversed(contract["layers"])]
    files = re.findall(r"`([\w/]+\.py)`", text)
    assert [file for file in files if not (ROOT / "autocast" / file).exists() and not (ROOT / file).exists()] == []


def test_the_reference_names_every_flag_and_public_name():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    flags = [f"`--{flag}`" for command in ("convert", "compare", "calibrate", "batch") for flag in flags_of(command)]
    names = [f"`{name}" for name in autocast.__all__ if not name.startswith("_")]
    assert [word for word in (*flags, *names) if word not in text] == []
