"""Users' files, as people really save them."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image

import hubnotes as hn
from hubnotes.data import tables
from hubnotes.data.collection import Columns, read_collection

TEXTS = ["Café, please", "NA", 'He said "null"', "None", "two\nlines", "007"]
LABELS = ["a", "b", "NA", "a", "b", "NA"]
CLEAN = pd.DataFrame({"text": TEXTS, "label": LABELS})
VECTORS = np.random.default_rng(0).normal(size=(6, 4)).round(4)

SAVED_AS = {
    "clean": lambda table: table.to_csv(index=False).encode(),
    "with the index": lambda table: table.to_csv().encode(),
    "semicolons": lambda table: table.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs, UTF-16": lambda table: table.to_csv(index=False, sep="\t").encode("utf-16"),
    "Excel": lambda table: table.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "Windows": lambda table: ("sep=;\r\n" + table.to_csv(index=False, sep=";")).encode("cp1252"),
    "title and empty rows": lambda table: ("Export of March\n\n" + table.to_csv(index=False) + ",\n\n").encode(),
    "capitals": lambda table: table.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False).encode(),
    "empty column": lambda table: table.assign(**{"": ""}).to_csv(index=False).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_of_texts_or_vectors_reads_the_same_however_it_was_saved(form, tmp_path):
    (path := tmp_path / "table.CSV").write_bytes(SAVED_AS[form](CLEAN))
    dataset = hn.load_dataset(path)
    assert dataset.items.tolist() == TEXTS and dataset.subclasses.tolist() == LABELS
    path.write_bytes(
        SAVED_AS[form](CLEAN.join(pd.DataFrame(VECTORS).add_prefix("e")).assign(id=range(5, 11), year=1999))
    )
    found = read_collection(path)
    assert (found.vectors == VECTORS).all() and found.items == TEXTS and found.ids == [str(n) for n in range(5, 11)]


NAMED = pd.DataFrame(VECTORS, columns=["height", "width", "x", "y"])
LISTS = CLEAN.assign(embedding=VECTORS.tolist())
VECTOR_FILES = {
    "a.npy": lambda path: np.save(path, VECTORS),
    "a.npz": lambda path: np.savez(path, anything=VECTORS, labels=LABELS),
    "a.safetensors": lambda path: safetensors.torch.save_file({"w": torch.tensor(VECTORS)}, path),
    "pandas.csv": lambda path: pd.DataFrame(VECTORS).to_csv(path),
    "shuffled index.csv": lambda path: pd.DataFrame(VECTORS, index=[9, 2, 70, 4, 1, 8]).to_csv(path),
    "no header.csv": lambda path: np.savetxt(path, VECTORS, delimiter=","),
    "no header, row numbers.tsv": lambda path: pd.DataFrame(VECTORS).to_csv(path, header=False, sep="\t"),
    "savetxt.txt": lambda path: np.savetxt(path, VECTORS, header="made by numpy"),
    "named.csv": lambda path: NAMED.assign(docId=[4, 9, 1, 3, 8, 2], n=range(1, 7)).to_csv(path, index=False),
    "lists.csv": lambda path: LISTS.to_csv(path),
    "arrays.csv": lambda path: CLEAN.assign(v=list(VECTORS)).to_csv(path),
    "lists.parquet": lambda path: LISTS.to_parquet(path),
    "named.parquet": lambda path: NAMED.set_axis([7, 3, 9, 1, 0, 4]).to_parquet(path),
    "lists.jsonl": lambda path: LISTS.to_json(path, orient="records", lines=True),
    "named.jsonl": lambda path: NAMED.to_json(path, orient="records", lines=True),
    "bare.jsonl": lambda path: path.write_text("\n\n".join(map(json.dumps, VECTORS.tolist()))),
    "named.xlsx": lambda path: NAMED.to_excel(path, startrow=2),
}


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_every_format_gives_the_same_vectors(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_CELLS", 256)  # several pieces
    VECTOR_FILES[name](tmp_path / name)
    np.testing.assert_array_equal(read_collection(tmp_path / name).vectors, VECTORS)


def test_bfloat16_safetensors_and_memory_mapped_npy(tmp_path):
    safetensors.torch.save_file({"w": torch.eye(3, dtype=torch.bfloat16)}, tmp_path / "a.safetensors")
    assert hn.knn(read_collection(tmp_path / "a.safetensors").vectors, np.eye(3), k=1).indices.ravel().tolist() == [
        0,
        1,
        2,
    ]
    np.save(tmp_path / "a.npy", VECTORS)
    assert isinstance(read_collection(tmp_path / "a.npy").vectors, np.memmap)


def test_a_faiss_flat_index_gives_its_vectors_ids_and_metric(tmp_path):
    # In a process of its own: on macOS, faiss and torch cannot share one.
    script = """
import faiss, numpy as np, pytest
from hubnotes.data.collection import read_collection
index = faiss.IndexIDMap(faiss.IndexFlatIP(3))
index.add_with_ids(np.eye(3, dtype="float32"), np.array([7, 8, 9]))
faiss.write_index(index, "flat.faiss")
faiss.write_index(faiss.IndexHNSWFlat(3, 4), "graph.faiss")
found = read_collection("flat.faiss")
print(found.vectors.trace(), found.ids, found.metric)
with pytest.raises(ValueError, match="IndexHNSWFlat"):
    read_collection("graph.faiss")
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "3.0 [7 8 9] dot"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "e0,e1\n1.5,2\n3,\n", "row 3, column 'e1'"),
        ("a.csv", "e0,e1\n1.5,2\n3,NaN\n", "row 3, column 'e1'"),
        ("a.csv", "e0,e1,e2\n1.5,,1\n3,,2\n4,5,6\n", "row 2, column 'e1'"),
        ("a.csv", "e0,e1\n1.5,2\n1,2\n3,4,5\n", "row 4 has 3 cells"),
        ("a.csv", "e0;e1\n1,234;2\n3;4,500\n", "decimals or thousands"),
        ("a.csv", "0.5,0.1,3\n0.2,0.7,1\n0.3,0.9,1\n0.4,0.8,2\n", "--label-column 2"),
        ("a.csv", 'text,e0\n"never closed,1\nfine,2\n', "row 2 opens a quotation"),
        ("a.csv", "text,label\nhello,a\nthere,b\n", "--text-column and --model"),
        ("a.csv", 'v\n"[0.1 ... 0.9]"\n"[0.1 ... 0.8]"\n', r"holds '\.\.\.'"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v": [1]}\n', "row 2 has a vector of 1 numbers"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v"\n', "line 2 is not JSON"),
        ("a.npy", "not an array", "numpy.save"),
        ("a.npz", "not an archive", "damaged"),
        ("a.parquet", "not a table", "damaged"),
        ("a.safetensors", "no tensors", "damaged"),
        ("a.pkl", "", "Give .npy"),
    ],
)
def test_a_bad_file_of_vectors_names_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_collection(tmp_path / name)


def test_a_misspelt_column_lists_the_real_ones(tmp_path):
    LISTS.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match=r"no column called 'lable'.*text, label, embedding"):
        read_collection(tmp_path / "a.csv", Columns({"label": "lable"}))


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", texts=np.array(TEXTS, dtype=object), labels=LABELS)
    np.save(tmp_path / "a.npy", np.array(TEXTS, dtype=object))
    for read, name in [(hn.load_dataset, "a.npz"), (read_collection, "a.npz"), (read_collection, "a.npy")]:
        with pytest.raises(ValueError, match="never loaded"):
            read(tmp_path / name)


@pytest.mark.parametrize(("label", "encoding"), [("Foë Nésö", "utf-8"), ("討漢表ィサ", "utf-8"), ("Café", "cp1252")])
def test_a_few_letters_among_many_numbers_are_not_garbled(label, encoding, tmp_path):
    spellings = [label] * 4 + [f"{label.upper()}.", f" {label}"]
    NAMED.assign(label=spellings).to_csv(tmp_path / "a.csv", encoding=encoding)
    assert read_collection(tmp_path / "a.csv").labels.tolist() == [label] * 6


def test_an_empty_text_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nhello,a\n\n,b\n")
    with pytest.raises(ValueError, match="row 4 has an empty 'text' cell"):
        hn.load_dataset(tmp_path / "a.csv")


def test_real_subclasses_are_kept_apart_by_their_class(tmp_path):
    np.savez(tmp_path / "a.npz", X=VECTORS, y=list("aaabbb"), subclasses=[1, 1, 2, 1, 3, 3])
    dataset = hn.load_dataset(tmp_path / "a.npz")
    assert dataset.kind == "features" and dataset.classes.tolist() == list("aaabbb")
    assert dataset.subclasses.tolist() == ["a/1", "a/1", "a/2", "b/1", "b/3", "b/3"]


def test_a_folder_of_mixed_pictures(tmp_path):
    pictures = {
        "cat/a.PNG": Image.new("RGBA", (40, 40)),
        "cat/b.jpg": Image.new("L", (300, 90), 255),
        "dog/c.png": Image.fromarray(np.full((40, 50), 2**15, dtype=np.uint16)),
    }
    for name, picture in pictures.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(tmp_path / name)
    for clutter in ("cat/.DS_Store", "cat/._a.PNG", "dog/Thumbs.db", "README.txt"):
        (tmp_path / clutter).write_text("clutter")
    dataset = hn.load_dataset(tmp_path)
    assert dataset.items.shape == (3, 40, 40, 3) and dataset.subclasses.tolist() == ["cat", "cat", "dog"]
    assert dataset.items[:, 20, 20, 0].tolist() == [255, 255, 128]
    (tmp_path / "dog/broken.png").write_text("not a picture")
    with pytest.raises(ValueError, match=r"broken\.png"):
        hn.load_dataset(tmp_path)


def test_a_misspelt_data_set_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'fashion_mnist'"):
        hn.load_dataset("Fashion-MNIST")
