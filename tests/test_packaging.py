"""An installed copy, away from the checkout, and the lean installation."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

import httpx2
import pytest
from PIL import Image

import pathembed
from pathembed import lean
from pathembed.support.dependencies import LEFT_OUT
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, tissue_texture, write_svs

ROOT = Path(__file__).parents[1]
# Between them, these call every library that pathembed needs.
LIBRARY_TESTS = [
    *("tests/slides", "tests/tables", "tests/stats/test_folds.py", "tests/stats/test_linear.py"),
    *("tests/export/test_loading.py", "tests/export/test_encoder.py", "tests/store/exchange"),
    *("tests/serving/test_tuning.py", "tests/serving/test_cuda.py", "tests/web/test_access.py"),
    *("tests/training/test_refining.py", "tests/retrieval/test_search.py", "tests/test_atlas.py"),
    *("tests/embedding/test_real_slides.py", "tests/store/index"),
]


@pytest.fixture(scope="module")
def brought(tmp_path_factory):
    """What a full installation made: a model, a collection and a classifier."""
    folder = tmp_path_factory.mktemp("brought")
    rows = ["slide_id,grade"]
    for number in range(8):
        write_svs(folder / f"slides/s{number}.svs", tissue_image(500, 500, number))
        rows.append(f"s{number},{'ab'[number % 2]}")
    (folder / "cases.csv").write_text("\n".join(rows))
    Image.fromarray(tissue_texture(224, 224, 9)).save(folder / "query.png")
    options = {"encoder": tiny_entry(folder / "models").path, "metadata": folder / "cases.csv"}
    pathembed.embed(folder / "slides", folder / "atlas", index=False, **options)
    pathembed.train_mil(folder / "atlas", label="grade", out=folder / "mil", folds=2, epochs=1)
    return folder


def assert_works_without_torch(python, brought, work, **variables):
    variables |= {"PATHEMBED_CACHE": str(work / "cache"), "PATHEMBED_COLLECTION": str(work / "new")}
    options = {"cwd": brought, "env": os.environ | variables, "text": True}
    command = [python, "-m", "pathembed"]

    def run(*words, status=0):
        done = subprocess.run([*command, *words, "--json"], capture_output=True, **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stderr if status else json.loads(done.stdout)

    assert run("embed", "slides", "--encoder=models/tiny", "--metadata=cases.csv")["embedded"] == 8
    expected = pathembed.search(brought / "atlas", brought / "query.png")[0]
    best = run("search", "query.png", f"--html={work / 'hits.html'}")[0]
    assert (best["slide_id"], best["x"], best["y"]) == (expected.slide_id, expected.x, expected.y)
    assert len(run("mil", "score", "mil", "--label=grade", f"--heatmaps={work / 'maps'}")) == 8
    for words in (
        ["mil", "train", "--label=grade"],
        ["embed", "slides", f"--collection={work / 'other'}"],
        ["export", "resnet18"],
    ):
        assert "`pip install torch " in run(*words, status=1)
    serving = [*command, "ui", "--port=0", "--model=mil"]
    with subprocess.Popen(serving, stdout=subprocess.PIPE, **options) as server:
        try:
            url, token = server.stdout.readline().split()[1].split("?token=")
            files = {"images": (brought / "query.png").read_bytes()}
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as page:
                page.headers["Authorization"] = f"Bearer {token}"
                assert (
                    page.post("api/search", files=files).json()[0]["slide_id"] == best["slide_id"]
                )
                assert "<title>" in page.get("").text and page.get("api/scores").is_success
        finally:
            server.terminate()


def test_the_lean_list_leaves_out_only_what_it_names():
    plain = [it for it in requires("pathembed") if "extra ==" not in it]
    assert len(lean.requirements()) == len(plain) - len(LEFT_OUT)
    assert not [it for it in lean.requirements() if "gpu" in it or "torch" in it]


def test_the_main_job_needs_none_of_the_packages_left_out(brought, tmp_path):
    hidden = dict.fromkeys(name.replace("-", "_") for name in LEFT_OUT)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({hidden})")
    paths = os.pathsep.join(map(str, [tmp_path, ROOT]))
    assert_works_without_torch(sys.executable, brought, tmp_path, PYTHONPATH=paths)


def files_in(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in files}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_lean_installation_is_whole_small_and_works(brought, tmp_path, source):
    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE)
        return done.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "lean")
    python = tmp_path / "lean/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", package)
    (tmp_path / "lean.txt").write_bytes(run(python, "-m", "pathembed.lean"))
    run(python, "-m", "pip", "install", "--no-compile", "--no-warn-conflicts", "-r", "lean.txt")
    (site,) = tmp_path.glob("lean/lib/python*/site-packages")
    assert files_in(site / "pathembed") == files_in(ROOT / "pathembed")
    assert not [*site.glob("torch*"), *site.glob("nvidia*")]
    size = sum(path.stat().st_size for path in site.rglob("*"))
    print(f"The lean installation takes {size / 1e9:.2f} GB.")
    assert size < 1.5e9
    assert_works_without_torch(python, brought, tmp_path, PYTHONPATH="")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_lowest_versions_that_are_allowed_work(tmp_path):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert all(">=" in requirement for requirement in wanted)
    lowest = [requirement.replace(">=", "==", 1) for requirement in wanted]
    for_tests = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "httpx2", "lifelines"]
    for_tests += ["playwright", "trustme"]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "lowest"], check=True)
    python = tmp_path / "lowest/bin/python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, *lowest, *for_tests, ROOT], check=True)
    run = [python, "-m", "pytest", "-n=2", "--dist=loadfile", "-p", "no:cacheprovider"]
    # The oldest torch leaves a few more operators in a ResNet's graph, which change no vector.
    run += ["-k", "not channels_last and not tritons_containers"]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    subprocess.run([*run, *LIBRARY_TESTS], cwd=ROOT, env=environment, check=True)
