"""Users' files, as people really save them."""

import json
import struct
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hubnotes as hn
from hubnotes.data import text_files, vector_columns
from hubnotes.data.reader import read_items
from hubnotes.data.tables import Reading

TEXTS = ["Café, please", "NA", 'He said "null"', "None", "two\nlines", "007"]
LABELS = ["a", "b", "NA", "a", "b", "NA"]
CLEAN = pd.DataFrame({"text": TEXTS, "label": LABELS})
VECTORS = np.random.default_rng(0).normal(size=(6, 4)).round(4)


def read_collection(path, **reading):
    return read_items(path, Reading(**reading)).items


def read_texts(path, **reading):
    return read_items(path, Reading(**reading), roles=["text"], needed=["text"]).items.own_contents()


SAVED_AS = {
    "clean": lambda table: table.to_csv(index=False).encode(),
    "with the index": lambda table: table.to_csv().encode(),
    "semicolons": lambda table: table.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs, UTF-16": lambda table: table.to_csv(index=False, sep="\t").encode("utf-16"),
    "Excel": lambda table: table.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "Windows": lambda table: ("sep=;\r\n" + table.to_csv(index=False, sep=";")).encode("cp1252"),
    "title and empty rows": lambda table: ("Export of March\n\n" + table.to_csv(index=False) + ",\n\n").encode(),
    "capitals": lambda table: table.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False).encode(),
    "two files joined": lambda table: (table[:3].to_csv() + table[3:].to_csv()).encode(),
    "Spark": lambda table: table.to_csv(index=False, doublequote=False, escapechar="\\", quoting=1).encode(),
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
    assert (found.vectors == VECTORS).all() and found.contents == TEXTS
    assert found.ids.tolist() == [str(n) for n in range(5, 11)]


NAMED = pd.DataFrame(VECTORS, columns=["height", "width", "x", "y"])
LISTS = CLEAN.assign(embedding=VECTORS.tolist())
WORDS = ["text", "#ai", "#", '"', ",", "1"]


def beside_numbers(cells):
    return pd.DataFrame({"year": [1999, 2004, 2001] * 2, "score": VECTORS[:, 0], "v": cells})


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as book:
        for name, table in sheets.items():
            table.to_excel(book, sheet_name=name, index=False)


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
    "array.json": lambda path: LISTS.to_json(path, orient="records", indent=1),
    "arrow.parquet": lambda path: pa.table(LISTS).to_pandas(types_mapper=pd.ArrowDtype).to_parquet(path),
    "parts": lambda path: LISTS.assign(part=[0, 0, 0, 1, 1, 1]).to_parquet(path, partition_cols=["part"]),
    "spark.parquet": lambda path: beside_numbers(
        [{"type": 1, "size": None, "indices": None, "values": row} for row in VECTORS.tolist()]
    ).to_parquet(path),
    "nested.parquet": lambda path: beside_numbers(VECTORS[:, None].tolist()).to_parquet(path),
    "nested.jsonl": lambda path: beside_numbers(VECTORS[:, None].tolist()).to_json(path, orient="records", lines=True),
    "nested.csv": lambda path: beside_numbers(VECTORS[:, None].tolist()).to_csv(path),
    "numpy scalars.csv": lambda path: beside_numbers([list(row) for row in VECTORS]).to_csv(path),
    "tuples.csv": lambda path: beside_numbers([tuple(row) for row in VECTORS.tolist()]).to_csv(path),
    "spaces.csv": lambda path: beside_numbers([" ".join(map(str, row)) for row in VECTORS]).to_csv(path),
    "lists.tsv": lambda path: LISTS[["label", "embedding"]].to_csv(path, sep="\t", header=False),
    "one column.csv": lambda path: pd.Series(VECTORS.tolist()).to_csv(path, index=False),
    "decimal commas.csv": lambda path: NAMED.to_csv(path, sep=";", decimal=",", header=False, index=False),
    "words.vec": lambda path: path.write_text(
        "6 4\n" + "".join(f"{word} {' '.join(map(str, row))} \n" for word, row in zip(WORDS, VECTORS, strict=True))
    ),
    "second sheet.xlsx": lambda path: workbook(path, About=pd.DataFrame({"note": ["Made in May"]}), Data=NAMED),
    "named.xlsx": lambda path: NAMED.to_excel(path, startrow=2),
}


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_every_format_gives_the_same_vectors(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BATCH_CHARACTERS", 4)  # several pieces
    monkeypatch.setattr(vector_columns, "_BATCH_ROWS", 4)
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
    assert isinstance(read_collection(tmp_path / "a.npy").vectors.base, np.memmap)


def test_a_faiss_flat_index_gives_its_vectors_ids_and_metric(tmp_path):
    # In a process of its own: on macOS, faiss and torch cannot share one.
    script = """
import faiss, numpy as np, pytest
from hubnotes.data.reader import read_items
from hubnotes.report.files import audit_files
index = faiss.IndexIDMap(faiss.IndexFlatIP(3))
index.add_with_ids(np.eye(3, dtype="float32"), np.array([7, 8, 9]))
faiss.write_index(index, "flat.faiss")
faiss.write_index(faiss.IndexHNSWFlat(3, 4), "graph.faiss")
found = read_items("flat.faiss")
print(found.items.vectors.trace(), found.items.ids, found.metric)
manhattan = faiss.IndexFlat(3, faiss.METRIC_L1)
manhattan.add(np.eye(3, dtype="float32"))
faiss.write_index(manhattan, "l1.faiss")
with pytest.raises(ValueError, match="METRIC_L1"):
    audit_files("l1.faiss", k=1)
with pytest.raises(ValueError, match="IndexHNSWFlat"):
    read_items("graph.faiss")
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
        ("a.csv", 'text,e0\n"never closed,1\nfine,2\n', "quotation mark that is never closed"),
        ("a.csv", "text,label\nhello,a\nthere,b\n", "--text-column and --model"),
        ("a.csv", 'v\n"[0.1 ... 0.9]"\n"[0.1 ... 0.8]"\n', r"holds '\[0.1 \.\.\. 0.9"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v": [1]}\n', "row [12], column 'v'.*plain list"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v"\n', "line 2 is not JSON"),
        ("a.csv", "0,1,2\n0.5,0.1,0.2\n,,\n0.3,0.1,0.7\n", "row 3 has no numbers"),
        ("a.csv", 'year,score,vec\n1999,0.5,\n2001,0.7,"{1.5,2}"\n2002,0.1,"{1,2.5}"\n', "row 2, column 'vec'"),
        ("a.csv", 'year,score,v\n1999,0.5,"(3,[0,1],[1.5,2.5])"\n2001,0.7,"(3,[0,2],[1.5,2.5])"\n', "column 'v'"),
        ("a.csv", "year,score,embedding\n1999,0.5,AACAPwAAAEA=\n2001,0.7,AACAPwAAAEB=\n", "column 'embedding'"),
        ("a.csv", "query_id,doc_id,rank\n1,7,1\n1,9,2\n2,7,1\n2,4,2\n", "log of search results"),
        ("a.csv", "qid,docno,rank,score\n1,7,1,0.9\n1,9,2,0.5\n2,7,1,0.8\n2,4,2,0.1\n", "log of search results"),
        ("a.json", '{"v": {"0": [1, 2], "1": [3, 4]}}', "orient='records'"),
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
        read_items(tmp_path / "a.csv", Reading({"label": "lable"}), needed=["label"])


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", texts=np.array(TEXTS, dtype=object), labels=LABELS)
    np.save(tmp_path / "a.npy", np.array(TEXTS, dtype=object))
    for read, name in [(hn.load_dataset, "a.npz"), (read_collection, "a.npz"), (read_collection, "a.npy")]:
        with pytest.raises(ValueError, match="never loaded"):
            read(tmp_path / name)


@pytest.mark.parametrize(("label", "encoding"), [("Foë Nésö", "utf-8"), ("討漢表ィサ", "utf-8")])
def test_a_few_letters_among_many_numbers_are_not_garbled(label, encoding, tmp_path):
    spellings = [label] * 4 + [f"{label.upper()}.", f" {label}"]
    NAMED.assign(label=spellings).to_csv(tmp_path / "a.csv", encoding=encoding)
    assert read_collection(tmp_path / "a.csv").labels.tolist() == [label] * 6


def test_an_empty_text_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nhello,a\n\n,b\nbye,b\n")
    with pytest.warns(UserWarning, match=r"left out row 4 \(empty text\)"):
        assert hn.load_dataset(tmp_path / "a.csv").items.tolist() == ["hello", "bye"]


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


@pytest.mark.parametrize("dim", [64, 384, 768])
@pytest.mark.parametrize("index", [False, True])
def test_arrays_that_pandas_prints_over_several_lines(dim, index, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(30, dim)).astype(np.float32)
    pd.DataFrame({"embedding": list(vectors)}).to_csv(tmp_path / "a.csv", index=index)
    np.testing.assert_allclose(read_collection(tmp_path / "a.csv").vectors, vectors, atol=1e-6)


def test_word_vectors_keep_every_word(tmp_path):
    VECTOR_FILES["words.vec"](path := tmp_path / "words.txt")
    assert read_collection(path).ids.tolist() == WORDS
    path.write_text("".join(path.read_text().splitlines(keepends=True)[3:]))  # starts with the word "#"
    assert read_collection(path).ids.tolist() == WORDS[2:]


WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 12)).round(4))


@pytest.mark.parametrize(
    "names",
    [[*(f"img_{n}" for n in range(8)), *(f"txt_{n}" for n in range(4))], ["tempo", *(f"mfcc{n}" for n in range(8))]],
)
def test_two_likely_readings_are_refused_and_each_named_option_works(names, tmp_path):
    WIDE.iloc[:, : len(names)].set_axis(names, axis=1).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="--vector-column") as refusal:
        read_collection(path)
    options = str(refusal.value).partition("--vector-column")[2].split("'")[1::2]
    widths = [read_collection(path, columns={"vector": option}).vectors.shape[1] for option in options]
    assert widths == [8, len(names) - 8, len(names)]


def test_the_statement_names_what_was_used_ignored_and_passed_over(tmp_path):
    table = WIDE.add_prefix("e").assign(size="(640, 480)", label=["A", "a", "a", "b"] * 5)
    (path := tmp_path / "a.csv").write_text("My export\n" + table.to_csv(index=False), encoding="utf-16")
    source = read_items(path)
    assert (source.items.vectors == WIDE.to_numpy()).all()
    for part in ("20 rows of 12", "vector from 'e0'", "ignored 'size'", "UTF-16", "row 1 (title)", "'A' as 'a'"):
        assert part in str(source)


def test_two_sheets_of_data_need_a_choice(tmp_path):
    workbook(path := tmp_path / "a.xlsx", Old=CLEAN[:2], New=CLEAN.assign(lookup="#N/A"))
    with pytest.raises(ValueError, match=r"'Old', 'New'.*--sheet"):
        read_texts(path)
    assert read_texts(path, sheet="New") == TEXTS


def test_a_cell_that_says_text_is_no_header(tmp_path):
    CLEAN.assign(label="text").to_csv(tmp_path / "a.csv")
    assert read_texts(tmp_path / "a.csv") == TEXTS


@pytest.mark.parametrize("first", ["I can call, text, and browse all day", "Text, call or write", '"Quoted', "A body"])
def test_a_txt_file_has_one_text_on_each_line(first, tmp_path):
    lines = [first, "Battery died, sadly, after a week", "Love it, really"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert read_texts(tmp_path / "a.txt") == lines


@pytest.mark.parametrize("closing", ['the screen is 27" wide', 'the screen is 27"', "never closed"])
def test_a_tab_separated_file_keeps_its_stray_quotation_marks(closing, tmp_path):
    texts = [f"sentence {number}" for number in range(500)]
    texts[300], texts[412] = '"An opening mark', closing
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{row}\t{text}\n" for row, text in enumerate(texts)))
    assert read_texts(tmp_path / "a.tsv") == texts


def test_no_header_keeps_the_first_row(tmp_path):
    CLEAN.to_csv(tmp_path / "a.csv", header=False, index=False)
    with pytest.raises(ValueError, match="--no-header"):
        read_texts(tmp_path / "a.csv")
    assert read_texts(tmp_path / "a.csv", no_header=True, columns={"text": "0"}) == TEXTS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Где мой заказ"),
        ("gbk", "我的订单在哪里"),
        ("cp1256", "أين طلبي من فضلك"),
        ("cp949", "제 주문은 어디에 있나요"),
        ("cp1250", "Proszę o zwrot pieniędzy za przesyłkę"),
        ("cp932", "後半に決勝点を挙げた。"),
        ("cp1252", "Où est ma commande de Noël"),
    ],
)
def test_csv_as_excel_saves_it_in_other_countries(encoding, text, tmp_path):
    """The sentences are model-written."""
    (tmp_path / "a.csv").write_bytes(("text;label\r\n" + f"{text};a\r\n" * 5).encode(encoding))
    assert read_texts(tmp_path / "a.csv") == [text] * 5


@pytest.mark.parametrize(
    "content", [NAMED.assign(text="Café").to_csv().encode("cp1252"), "text\ncafé\nüber\n".encode() + b"it\x92s"]
)
def test_an_encoding_that_cannot_be_told_is_refused_until_it_is_named(content, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match="--encoding"):
        read_texts(tmp_path / "a.csv")
    assert read_texts(tmp_path / "a.csv", encoding="cp1252")[-1] in ("Café", "it\N{RIGHT SINGLE QUOTATION MARK}s")


def test_half_an_emoji_is_read_from_a_file_and_named_in_python(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "cut \\ud83d"}\n{"text": "whole \\ud83d\\ude42"}\n')
    assert read_texts(tmp_path / "a.jsonl") == ["cut \N{REPLACEMENT CHARACTER}", "whole 🙂"]
    with pytest.raises(ValueError, match="row 1 holds half a character"):
        hn.make_dataset(["fine", "cut \ud83d"], [0, 1])


CELL = st.text(st.sampled_from('ab1 ,;\t|"\n#é[]'), min_size=1, max_size=12).filter(
    lambda text: text == text.strip() != ""
)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=8), st.sampled_from(",;\t"), st.booleans())
def test_whatever_pandas_writes_comes_back(tmp_path_factory, rows, separator, index):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    pd.DataFrame(rows, columns=["note", "text"]).to_csv(path, sep=separator, index=index)
    assert read_texts(path) == [text for _, text in rows]


GREYS = np.kron(np.random.default_rng(0).integers(2, 255, (4, 4)), np.ones((8, 8), dtype=int))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", (GREYS * 257).astype(np.uint16)),
        ("a.pgm", (GREYS * 257).astype(np.uint16)),
        ("a.tif", (GREYS * 257).astype(np.int32)),
        ("a.tif", GREYS.astype(np.int32)),
        ("a.tif", (GREYS / 255).astype(np.float32)),
    ],
)
def test_deep_pictures_keep_their_greys(name, pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    assert (hn.make_dataset([tmp_path / name] * 2, [0, 1]).items[0, ..., 0] == GREYS).all()


def test_a_photo_with_a_mistyped_exif_tag_is_still_turned_upright(tmp_path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    Image.new("RGB", (64, 48)).save(
        tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    )
    assert hn.make_dataset([tmp_path / "a.jpg"] * 2, [0, 1]).items.shape == (2, 64, 48, 3)
