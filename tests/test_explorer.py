import os
import shutil
import socket
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager

import nbformat
import numpy as np
import pytest
from matplotlib import font_manager

import hubnotes as hn
from hubnotes.report.plots import plot_hub

KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python"}}


def test_the_view_follows_the_controls():
    rng = np.random.default_rng(0)
    gallery, queries = rng.normal(size=(200, 6)), rng.normal(1, size=(80, 6))
    gallery[7] = 50
    items = [f"<item {row}>" for row in range(200)]
    explorer = hn.audit(gallery, queries, metric="dot", items=items, reductions=["nicdm"]).explore()
    assert explorer.hub.value == 7 and "&lt;item 7&gt;" in explorer.view()
    explorer.metric.value, explorer.reduction.label, explorer.k.value, explorer.query.label = "cosine", "nicdm", 2, "5"
    assert explorer.hub.value == 7
    explorer.hub.index = 0
    expected = hn.knn(gallery, queries, k=3, reduction="nicdm")
    assert explorer.hub.value == hn.hubness(expected, k=2).counts.argmax()
    after = explorer.view().partition("after the fix: cosine + nicdm")[2]
    assert [f"&lt;item {row}&gt;" in after for row in expected.indices[5]] == [True, True, False]


def test_every_fix_shows_the_neighbours_of_knn_for_any_query_and_k():
    gallery, queries = np.random.default_rng(0).normal(0.3, size=(2, 220, 12))
    report = hn.audit(gallery, queries, k=3, query_items=[f"Question {n}." for n in range(220)])
    explorer = report.explore()
    assert len(explorer.query.options) == 220
    explorer.k.value, explorer.find.value = 12, "question 219."
    for fix in report.tried:
        expected = hn.knn(
            gallery, queries, k=12, metric=fix.metric, reduction=fix.reduction, bank=queries if fix.query_bank else None
        )
        assert explorer.neighbors(fix).tolist() == expected.indices[219].tolist(), fix


@contextmanager
def jupyterlab(tmp_path, theme="Light"):
    """A browser's page that shows tmp_path/a.ipynb."""
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    (settings := tmp_path / "LAB_SETTINGS/@jupyterlab/apputils-extension").mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text(f'{{"theme": "JupyterLab {theme}"}}')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    private = {
        f"JUPYTER{name}_DIR": str(tmp_path / name)
        for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES", "LAB_SETTINGS", "_DATA")
    }
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | private, stderr=subprocess.PIPE, text=True) as lab:
        try:
            assert any("is running at" in line for line in lab.stderr)
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
                    viewport={"width": 1400, "height": 1000}
                )
                page.set_default_timeout(120_000)
                page.goto(f"http://127.0.0.1:{port}/lab/tree/a.ipynb?token=test")
                yield page
        finally:
            lab.terminate()


def test_it_works_in_jupyterlab_and_the_saved_notebook_keeps_the_view(tmp_path):
    code = """import hubnotes as hn
from sklearn.datasets import load_digits
d = load_digits()
hn.audit(d.data, metric="dot", items=d.images, labels=d.target, reductions=["csls"]).explore()"""
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=KERNEL), tmp_path / "a.ipynb"
    )
    with jupyterlab(tmp_path) as page:
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Cell .cm-content").click()
        page.keyboard.press("Control+Enter")
        page.get_by_label("metric", exact=True).select_option("cosine")
        page.get_by_label("reduction", exact=True).select_option("csls")
        page.locator(".hubnotes b", has_text="cosine + csls").wait_for()
        page.keyboard.press("Control+s")
        deadline = time.monotonic() + 30
        while "<b>cosine + csls</b>" not in (tmp_path / "a.ipynb").read_text():
            assert time.monotonic() < deadline
            page.wait_for_timeout(200)


# WCAG's ratio between each text's colour and the first background behind it.
LEAST_CONTRAST = """() => {
    const channels = color => color.match(/[\\d.]+/g).map(Number);
    const light = color => channels(color).slice(0, 3).map(each => (each / 255) ** 2.2)
        .reduce((sum, each, place) => sum + each * [0.2126, 0.7152, 0.0722][place], 0.05);
    const behind = node => (color => channels(color)[3] < 0.5 ? behind(node.parentElement) : color)(
        getComputedStyle(node).backgroundColor);
    return Math.min(...[...document.querySelectorAll('.hubnotes :is(td, th, p, li, h2, h3, pre, span)')].map(
        node => Math.exp(Math.abs(Math.log(light(getComputedStyle(node).color) / light(behind(node)))))));
}"""


@pytest.mark.parametrize("trusted", [True, False])
def test_a_saved_report_and_explorer_are_readable_in_the_dark_theme_without_a_kernel(trusted, tmp_path, monkeypatch):
    digits, shown = hn.load_dataset("digits"), []
    report = hn.audit(digits.items.reshape(-1, 64), metric="dot", labels=digits.subclasses, reductions=[])
    monkeypatch.setattr("hubnotes.report.explorer.display", lambda value, **_: shown.append(value))
    report.explore()._ipython_display_()
    bundles = [{"text/html": report._repr_html_()}, shown[0], {"text/html": shown[1].data}]
    outputs = [nbformat.v4.new_output("display_data", each) for each in bundles]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(outputs=outputs)],
        metadata={"kernelspec": {"name": "gone", "display_name": "gone"}},
    )
    nbformat.write(notebook, tmp_path / "a.ipynb")
    if trusted:
        private = {f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "_DATA")}
        subprocess.run(
            [sys.executable, "-m", "jupyter", "trust", "a.ipynb"], cwd=tmp_path, env=os.environ | private, check=True
        )
    with jupyterlab(tmp_path, "Dark") as page:
        page.get_by_role("dialog").get_by_role("button", name="No Kernel").click()
        page.locator('body[data-jp-theme-light="false"] .hubnotes').nth(1).wait_for(state="attached")
        assert page.locator(".jp-OutputArea style").count() == 2 * trusted
        assert page.evaluate(LEAST_CONTRAST) > 4.5 and not page.get_by_text("Loading widget").is_visible()
        page.screenshot(path=tmp_path / "dark.png")


def test_japanese_is_cut_by_its_width_and_drawn_in_an_installed_font():
    if not any("IPAex" in name or "CJK" in name for name in font_manager.get_font_names()):
        pytest.skip("needs a Japanese font")
    ax = plot_hub(["速報 " + "今日は良い天気です" * 20, "短い文です"], ["日本語", "b"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each box that it draws
        ax.figure.canvas.draw()
    assert ax.texts[1].get_text().count("今日") > 3 and ax.texts[1].get_window_extent().x1 < ax.figure.bbox.x1
