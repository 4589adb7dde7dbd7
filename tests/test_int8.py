"""The int8 product under every instruction set, including those that this processor lacks."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import ir
from numba import njit

from hubnotes.search import int8
from hubnotes.search.bounds import M_STEP, encode


def vpdpbusd_in_plain_llvm(builder, name, words, sums, items, query):
    """Intel's definition: each lane gains four products of an unsigned and a signed byte."""
    wide = ir.VectorType(ir.IntType(32), 4 * words.count)
    products = builder.mul(builder.zext(items, wide), builder.sext(query, wide))
    for byte in range(4):
        sums = builder.add(sums, builder.shuffle_vector(products, products, words(list(range(byte, wide.count, 4)))))
    return sums


@pytest.mark.parametrize(
    "instructions", [int8.INSTRUCTIONS, (8, True), (16, True)], ids=["native", "avx-vnni", "avx512"]
)
def test_products_are_exact_at_the_limits_of_the_codes(instructions, monkeypatch):
    if instructions is None:
        pytest.skip("no fast int8")
    if instructions is not int8.INSTRUCTIONS:
        monkeypatch.setattr(int8, "INSTRUCTIONS", int8.Instructions(*instructions))
        monkeypatch.setattr(int8, "PANEL", 2 * instructions[0])
        monkeypatch.setattr(int8, "_call", vpdpbusd_in_plain_llvm)
    multiply_panel = int8.multiply_panel
    multiply = njit(lambda words, starts, panel, out: multiply_panel(words, starts, panel, out, 0))
    rng = np.random.default_rng(0)
    for dim in (1, 4, 63, 64, 65, 130, 1536):
        rows = rng.normal(size=(int8.PANEL, dim))
        rows[0], rows[1], rows[2], rows[3] = 1, -1, np.arange(dim) < 2, np.sign(rows[3])
        panels, measured = int8.new_panels(len(rows), dim), np.empty((len(rows), 5))
        encode(rows, np.ones(len(rows)), np.zeros(dim), True, panels, np.empty((0, 0), np.float32), measured)
        codes = np.rint(rows * (1 / measured[:, [M_STEP]]))
        words, starts = int8.as_queries(panels, 0, int8.GROUP, int8.INSTRUCTIONS.vnni)
        products = np.empty((int8.GROUP, int8.PANEL), dtype=np.float32)
        multiply(words[0], starts[0], panels[0], products)
        assert (products == codes[: int8.GROUP] @ codes.T).all()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="compiles for x86")
@pytest.mark.parametrize(
    ("processor", "features", "instruction"),
    [
        ("haswell", "+avx2", r"vpmaddubsw\s+%ymm"),
        ("alderlake", "+avx2,+avxvnni", r"\{vex\}\s+vpdpbusd\s+%ymm"),
        ("cascadelake", "+avx2,+avx512f,+avx512bw,+avx512vnni", r"vpdpbusd\s.*%zmm"),
    ],
)
def test_each_processor_gets_its_instruction(processor, features, instruction):
    script = """
import re, sys
from numba import njit
from hubnotes.search.int8 import multiply_panel
multiply = njit(lambda words, starts, panel, out: multiply_panel(words, starts, panel, out, 0))
multiply.compile("(int32[:, ::1], int32[:, ::1], int32[:, ::1], float32[:, ::1])")
print(len(re.findall(sys.argv[1], multiply.inspect_asm(multiply.signatures[0]))))
"""
    environment = {**os.environ, "NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    assert int(subprocess.check_output([sys.executable, "-c", script, instruction], env=environment)) >= 12


def test_a_processor_without_fast_int8_searches_float32_tiles(tmp_path):
    script = """
import numpy as np, hubnotes as hn, hubnotes.search.exact
hubnotes.search.exact.ExactSearch._kernels_loaded = True
rows = np.random.default_rng(0).normal(size=(3000, 16))
index = hn.Index(rows, metric="dot")
nearest = index.search(rows, k=1).indices[:, 0]
print((nearest == (rows @ rows.T).argmax(axis=1)).all(), "int8" in index._searcher._coded)
"""
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == [
        "True",
        "False",
    ]
