"""`import pathembed`: the names that a notebook and a type checker see."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from urllib.parse import urljoin

import click
import grimp
import httpx2
import pytest

import pathembed
from pathembed.cli.main import main
from tests.support.cohorts import needle_cohort
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, write_svs

CALLS = {
    "dump": "dump_features",
    "encoders": "list_encoders",
    "export": "export_encoder",
    "import": "import_features",
    "metadata": "update_metadata",
    "mil compare": "compare_mil",
    "mil score": "score_slides",
    "mil train": "train_mil",
    "stains": "survey_stains",
    "tissue map": "map_tissue",
    "tissue train": "train_tissue",
    "train": "train_encoder",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty working folder beside the home folder, so that a `~` left as it is would show."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not list(Path().iterdir())


def test_every_command_has_a_call():
    for name, command in main.commands.items():
        group = isinstance(command, click.Group)
        for words in [f"{name} {child}" for child in command.commands] if group else [name]:
            assert callable(getattr(pathembed, CALLS.get(words, words.replace(" ", "_"))))


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(pathembed.__file__).read_text())
    (checked,) = (node for node in tree.body if isinstance(node, ast.If))
    imports = [node for node in checked.body if isinstance(node, ast.ImportFrom)]
    seen = {it.asname: node.module for node in imports for it in node.names}
    public = set(dir(pathembed)) - {"__version__"}
    assert seen == {name: getattr(pathembed, name).__module__ for name in public}


def test_importing_loads_no_library_and_opening_no_heavy_one():
    code = (
        "import sys, pathembed; assert 'numpy' not in sys.modules;"
        "pathembed.open, pathembed.embed, pathembed.score_slides;"
        "assert not {'torch', 'pandas', 'sklearn', 'pymilvus', 'anndata'} & set(sys.modules);"
        "from pathembed import *; assert open.__module__ != 'pathembed.atlas'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_paths_may_be_text_and_results_are_brief(home):
    tiny_entry(home / "models")
    for number in range(2):
        write_svs(home / f"slides/s{number}.svs", tissue_image(900, 700, number))
    (home / "cases.csv").write_text("slide_id,grade\ns0,a\ns1,a\n")
    with pathembed.open_slide("~/slides/s0.svs") as slide:
        results = [slide, pathembed.plan_slide(slide, pathembed.Tiling())]
    results += [
        pathembed.embed("~/slides", "~/atlas", encoder="tiny", repository="~/models"),
        pathembed.update_metadata("~/atlas", "~/cases.csv"),
        hits := pathembed.search("~/atlas", slide="s0", repository="~/models"),
        hits[0],
        pathembed.write_gallery(hits, "~/hits.html"),
        pathembed.dump_features("~/atlas", "~/dumped"),
        pathembed.import_features("~/dumped", "~/imported", slides="~/slides"),
        pathembed.info("~/imported"),
        pathembed.reindex("~/atlas"),
        pathembed.remove("~/imported", "s1"),
        checkup := pathembed.doctor("~/atlas"),
        pathembed.open("~/atlas").read("s0"),
    ]
    assert checkup.problems == [] and (home / "hits.html").exists()
    assert "tiny" in [it.name for it in pathembed.list_encoders(repository="~/models")]
    assert [text for text in map(repr, results) if len(text) > 200] == []


def test_a_classifier_is_trained_scored_and_served_from_python(home):
    needle_cohort(home / "cohort", cases=8)
    trained = pathembed.train_mil("~/cohort", label="grade", out="~/model", folds=2, epochs=1)
    assert [len(fold.history) for fold in trained.folds] == [1, 1]
    scores = pathembed.score_slides("~/cohort", "~/model", by="slide", heatmaps="~/heatmaps")
    frame = scores.to_frame()
    assert frame["p_tumour"].tolist() == [it.probabilities["tumour"] for it in scores]
    evaluation = pathembed.evaluate("~/cohort", label="grade")
    shown = [trained, scores, evaluation, pathembed.Scorer("~/model")]
    assert [text for text in map(repr, shown) if len(text) > 200] == []
    pathembed.dump_features("~/cohort", "~/dumped")
    pathembed.import_features("~/dumped", "~/imported")
    with pathembed.ui("~/imported", model="~/model", port=0, same_encoder=True) as page:
        url, bearer = urljoin(page.url, "api/scores?slide=s00"), f"Bearer {page.token}"
        (served,) = httpx2.get(url, headers={"Authorization": bearer}, trust_env=False).json()
    assert served["probabilities"] == scores[0].probabilities
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(page.url, trust_env=False)


def test_no_modules_import_each_other():
    """Also through others, inside functions, or only for their types."""
    graph = grimp.build_graph("pathembed", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    del imports["pathembed"]
    assert len(list(TopologicalSorter(imports).static_order())) >= len(imports) > 100
