"""The manual's commands, code, notebook and links."""

import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import nbclient
import nbformat
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import pathembed
from pathembed.cli.main import main
from tests.support.photos import through_eyepiece

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HOW_TO = "embedding collections quality tissue retrieval evaluation scoring training"
# These run until they are stopped, and have tests of their own.
SERVERS = ("serve", "ui")
SHORTENED = {"mil train": ["--epochs", "2"], "stains": ["--tile-size", "224"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    typed = [block.partition("\n")[0] + "\n" for block in blocks(page, "console")]
    lines = "".join(blocks(page, "sh") + typed).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [it[it.index("pathembed") + 1 :] for it in words if "pathembed" in it[:-1]]


def run(words):
    shorter = SHORTENED.get(words[0]) or SHORTENED.get(" ".join(words[:2]), [])
    result = CliRunner().invoke(main, [*words, *shorter], catch_exceptions=False)
    assert result.exit_code == 0, (words, result.output)
    return result.stdout


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """The tutorial's files and collection, and the others that the how-to pages speak of."""
    folder = tmp_path_factory.mktemp("sample")
    subprocess.run([sys.executable, ROOT / "examples/sample_data.py", folder], check=True)
    pathembed.embed(folder / "slides", folder / "atlas", metadata=folder / "cases.csv")
    shutil.copytree(folder / "atlas/pictures", folder / "annotations")
    (folder / "differentials.csv").write_text("category,differential\nepithelium,dermis\n")
    (folder / "photo.jpg").write_bytes(through_eyepiece(np.array(Image.open(folder / "query.png"))))
    return folder


@pytest.fixture
def lab(sample, tmp_path, monkeypatch):
    shutil.copytree(sample, tmp_path / "lab")
    monkeypatch.chdir(tmp_path / "lab")


def test_the_tutorial_prints_what_it_shows(lab):
    def gist(text):
        """Figures depend on the processor. Words, ids and counts do not."""
        return re.sub(r"-?\d+\.\d+", "#", text).split()

    shutil.rmtree("atlas")
    for block in blocks(ROOT / "docs/tutorial.md", "console"):
        typed, *shown = block.splitlines()
        words = shlex.split(typed)[2:]
        printed = list(map(gist, run(words).splitlines()))
        # So do the runtime, what limits it, and a classifier's calls after two epochs.
        for line in shown[:1] if words[0] in ("embed", "mil") else shown:
            assert line == "..." or gist(line) in printed, line


@pytest.mark.parametrize("page", ["../README", *HOW_TO.split()])
def test_a_pages_commands_run(lab, page):
    found = [words for words in commands(ROOT / f"docs/{page}.md") if words[0] not in SERVERS]
    assert "".join(map(run, found))


def test_the_python_examples_run(lab):
    names = {}
    for page in ("docs/python.md", "README.md"):
        exec("".join(blocks(ROOT / page, "python")), names)
    assert names["hits"][0].metadata["diagnosis"] == "epithelium"
    assert names["vectors"].shape == (2, 512) and len(names["scores"]) == 12


def test_the_notebook_runs(tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    notebook = nbformat.read(examples / "tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=examples)
    outputs = [it for cell in notebook.cells for it in cell.get("outputs", ())]
    shown = [it.data.get("text/html", "") for it in outputs if "data" in it]
    assert [count for it in shown if (count := it.count("data:image/jpeg"))] == [5, 4]


def test_the_python_reference_lists_every_public_name():
    listed = re.findall(r"^::: pathembed\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert {*listed, "__version__"} == set(dir(pathembed))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_option_name_and_link_exists(page):
    for words in commands(page):
        command = main
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        known = {name for it in command.params for name in (*it.opts, *it.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("-")} <= known
    text = page.read_text()
    for name in re.findall(r"`(pathembed\.[\w.]+)`", text):
        assert pkgutil.resolve_name(name)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
