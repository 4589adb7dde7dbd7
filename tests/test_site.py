"""The links of the built site. `make docs` builds it."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

SITE = Path(__file__).parents[1] / "_docs"


@pytest.mark.skipif(not SITE.exists(), reason="the site is not built")
def test_every_notebook_has_a_page_and_every_local_link_leads_somewhere():
    notebooks = [path for path in (SITE.parent / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    broken = []
    for notebook in notebooks:
        page = SITE / notebook.relative_to(SITE.parent / "nbs").with_suffix(".html")
        for tag in BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser").select("a[href], img[src]"):
            target = urlsplit(tag.get("href") or tag["src"])
            if target.path and not target.scheme and not (page.parent / unquote(target.path)).exists():
                broken.append((page.name, target.path))
    assert notebooks and not broken
