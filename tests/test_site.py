"""The built site, in a browser too. `make docs` builds it."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from bs4 import BeautifulSoup

import hubnotes as hn

SITE = Path(__file__).parents[1] / "_docs"


needs_site = pytest.mark.skipif(not SITE.exists(), reason="the site is not built")


@needs_site
def test_every_notebook_has_a_page_and_every_local_link_leads_somewhere():
    notebooks = [path for path in (SITE.parent / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    broken = []
    for notebook in notebooks:
        page = SITE / notebook.relative_to(SITE.parent / "nbs").with_suffix(".html")
        for tag in BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser").select("a[href], img[src]"):
            assert tag.name != "img" or tag.get("alt"), (page.name, tag["src"][:80])
            target = urlsplit(tag.get("href") or tag["src"])
            if target.path and not target.scheme and not (page.parent / unquote(target.path)).exists():
                broken.append((page.name, target.path))
    assert notebooks and not broken


def test_every_public_name_has_an_example_that_runs_by_itself():
    cells = nbformat.read(SITE.parent / "nbs/guides/reference.ipynb", as_version=4).cells
    examples = {cell.source[5:-1]: after for cell, after in pairwise(cells) if cell.source.startswith("### ")}
    assert set(examples) == {*hn.__all__, "Report"}
    for example in examples.values():
        exec(example.source, {"__name__": "pasted"})


@pytest.fixture(scope="module")
def browser():
    """A page, and the address of the site."""
    from playwright.sync_api import sync_playwright

    if not SITE.exists() or not shutil.which("chromium"):
        pytest.skip("needs the built site, and Chromium")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with sync_playwright() as playwright:
            page, address = (
                playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
                f"http://127.0.0.1:{server.server_port}/",
            )
            page.elsewhere = []
            page.route(
                lambda url: not url.startswith(address),
                lambda route: (page.elsewhere.append(route.request.url), route.abort()),
            )
            yield page, address
        server.shutdown()


def test_the_manual_fits_a_phone_hides_nothing_on_a_laptop_and_loads_nothing_from_elsewhere(browser):
    (page, address), faults = browser, []
    cut = """[...document.querySelectorAll('.cell-output pre, .cell-output-display, .wide')]
        .filter(each => each.scrollWidth > each.clientWidth + 2).map(each => each.scrollWidth - each.clientWidth)"""
    for path in [SITE / "index.html", *SITE.glob("guides/*.html"), *SITE.glob("experiments/*.html")]:
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(address + path.relative_to(SITE).as_posix())
        faults += [(path.stem, 1280, each) for each in page.evaluate(cut)]
        page.set_viewport_size({"width": 390, "height": 800})
        if (width := page.evaluate("document.documentElement.scrollWidth")) > 390:
            faults.append((path.stem, 390, width))
    assert not faults and not page.elsewhere


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("install", "index"),
        ("Table 1", "hubs"),
        ("Sato", "findings"),
        ("query_ids", "reference"),
        ("--max-queries", "command"),
    ],
)
def test_the_search_finds_subtitles_and_tables(browser, words, wanted):
    page, address = browser
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(address + "guides/glossary.html")
    page.locator("#quarto-search button").first.click()
    page.locator(".aa-Input").fill(words)
    page.locator(f'.search-result-link[href*="{wanted}.html"]').first.wait_for(state="attached", timeout=20_000)


@needs_site
def test_the_reference_has_the_parameters_and_none_of_scikit_learns_own_text():
    text = BeautifulSoup((SITE / "guides/reference.html").read_text(encoding="utf-8"), "html.parser").main.text
    assert "fit_on_relevant" in text and "Report.cleanup" in text and "_request" not in text and ":term:" not in text
