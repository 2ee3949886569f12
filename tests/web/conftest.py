import os
import shutil
from urllib.parse import urlsplit

import h5py
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.collections import random_bags, tiles_of
from tests.web.support import TOKEN, Example, running


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """Shared, so tests that change a collection take `own_example`."""
    return Example.make(tmp_path_factory.mktemp("web"))


@pytest.fixture
def own_example(example, tmp_path):
    return example.copy(tmp_path)


@pytest.fixture(scope="session")
def model(example, tmp_path_factory):
    from pathembed.mil.training import train_mil

    folder = tmp_path_factory.mktemp("model")
    example.write_cohort(folder / "cohort")
    train_mil(folder / "cohort", label="grade", out=folder / "mil", folds=2, epochs=2)
    return folder / "mil"


@pytest.fixture(scope="session")
def client(example):
    with example.client() as client:
        yield client


@pytest.fixture(scope="session")
def site(example, model):
    with running(example.app(model=model)) as address:
        yield address


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    """For a module only: while it lasts, Playwright runs an event loop in this thread."""
    name = request.param
    paths = (shutil.which(name + end) for end in ("", "-browser", "-esr"))
    if not (path := next(filter(None, paths), None)):
        pytest.skip(f"needs {name} on PATH")
    expect.set_options(timeout=30_000)
    offline = ["background-networking", "component-update", "sync", "quic", "gpu"]
    with sync_playwright() as playwright:
        if name == "firefox":
            # This channel drives a Firefox that was not built for Playwright.
            still = {"ui.prefersReducedMotion": 1}
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=still
            )
        else:
            flags = [f"--disable-{it}" for it in offline]
            yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def open_page(browser, request):
    """Opens an address. Any script error, blocked resource or outside request fails the test.

    With PATHEMBED_SCREENSHOTS set to a folder, each test leaves its last screen there.
    """
    pages, faults = [], []

    def open_(address, *, phone=False, unlocked=True):
        size = {"width": 390, "height": 780} if phone else {"width": 1366, "height": 850}
        # Without a GPU, the pulse of loading placeholders takes a whole core.
        imitated = {"is_mobile": phone, "has_touch": phone, "reduced_motion": "reduce"}
        if browser.browser_type.name != "chromium":
            imitated = pytest.skip("only Chromium imitates a phone") if phone else {}
        page = browser.new_context(viewport=size, **imitated).new_page()
        pages.append(page)
        if unlocked:
            site = urlsplit(address)
            cookie = {"name": f"pathembed-{site.port}", "value": TOKEN}
            page.context.add_cookies([cookie | {"url": f"{site.scheme}://{site.netloc}"}])
        ours = ("/".join(address.split("/")[:3]) + "/", "data:", "blob:")
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(ours) or faults.append(it.url))
        page.goto(address)
        return page

    yield open_
    for page in pages:
        if folder := os.environ.get("PATHEMBED_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png", caret="initial")
        page.context.close()
    assert faults == []


@pytest.fixture(scope="session")
def imported(example, tmp_path_factory):
    """Another tool's features: of a slide that is here, of one that is not, and with no places."""
    folder = tmp_path_factory.mktemp("imported")
    (folder / "bags").mkdir()
    for name, bag in random_bags({"0": 12, "unlinked": 12, "bare": 12}).items():
        with h5py.File(folder / "bags" / f"{name}.h5", "w") as file:
            file["features"] = bag
            if name != "bare":
                file["coords"] = tiles_of(bag).coords // 2
    Example(folder, example.repository).command(
        "import", folder / "bags", "--slides", example.folder, "--no-index"
    )
    return folder / "atlas"
