import os
import shutil
import socket
import subprocess
import sys
import time

import nbformat
import numpy as np
import pytest

import hubnotes as hn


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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_it_works_in_jupyterlab_and_the_saved_notebook_keeps_the_view(tmp_path):
    from playwright.sync_api import sync_playwright

    code = """import hubnotes as hn
from sklearn.datasets import load_digits
d = load_digits()
hn.audit(d.data, metric="dot", items=d.images, labels=d.target, reductions=["csls"]).explore()"""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), tmp_path / "a.ipynb"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    private = {f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES")}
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
                page.screenshot(path=tmp_path / "explorer.png")
        finally:
            lab.terminate()
