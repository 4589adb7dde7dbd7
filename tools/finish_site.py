"""What Quarto leaves undone in a built site: python tools/finish_site.py _docs"""

import json
import sys
from pathlib import Path

from bs4 import BeautifulSoup

PARAMETERS = "The parameters and their defaults. This page was recorded under the profile that is printed below."


def finish(page):
    """Load nothing from elsewhere, let wide tables scroll, and fold an experiment's parameters away."""
    for script in page.select("script"):
        if script.get("src", "").startswith("http") or "define('jquery'" in script.text:
            script.decompose()
    for table in page.select("main table:not(.dataframe, .hubnotes table)"):
        table.wrap(page.new_tag("div", attrs={"class": "wide"}))
    for name in page.select("table.dataframe th"):
        if name.string:  # so that a long name may wrap
            *parts, last = name.string.extract().split("_")
            name.extend([*(each for part in parts for each in (f"{part}_", page.new_tag("wbr"))), last])
    for cell in page.select('.cell[data-tags*="parameters"]'):
        cell.wrap(page.new_tag("details")).insert(0, page.new_tag("summary", string=PARAMETERS))


def name_the_source(page, address):
    """A page of the internals hides the exported cells, which its examples need."""
    source = f"nbs/{Path(address).with_suffix('.ipynb').as_posix()}"
    note = page.new_tag("p", string=f"The source is the notebook {source}. The examples below run inside it.")
    page.main.header.insert_after(note)


def opening(page):
    """The text before the first section. Quarto's index lacks its subtitle, lists and tables."""
    parts = page.select("main > header .description, main > :not(header, section, nav, style, script)")
    return "\n".join(part.get_text(" ", strip=True) for part in parts)


def main(site):
    entries = json.loads((site / "search.json").read_text(encoding="utf-8"))
    for path in site.rglob("*.html"):
        page = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
        address = path.relative_to(site).as_posix()
        if page.main is None:
            continue
        whole = {"objectID": address, "href": address, "title": page.h1.get_text(strip=True), "section": ""}
        entries = [each for each in entries if each["href"] != address] + [whole | {"text": opening(page)}]
        finish(page)
        if address.startswith("api/"):
            name_the_source(page, address)
        path.write_text(str(page), encoding="utf-8")
    # The search shows only its first hits, and those in the source would crowd out the manual's.
    kept = [each for each in entries if not each["href"].startswith("api/")]
    kept += [each | {"text": ""} for each in entries if each["href"].startswith("api/") and not each["section"]]
    (site / "search.json").write_text(json.dumps(kept), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
