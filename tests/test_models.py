"""Our vectors against those of each model's own library."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoProcessor, AutoTokenizer

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.data.download import data_home
from hubnotes.encoders.fingerprint import encoder_fingerprint
from hubnotes.encoders.onnx_layers import Stack
from hubnotes.encoders.pictures import picture_encoder
from hubnotes.report.files import audit_files
from hubnotes.retrieval.vectors import TextVectors

TINY, E5, SIGLIP = "google/bert_uncased_L-2_H-128_A-2", "intfloat/e5-small-v2", "google/siglip-base-patch16-224"
pytestmark = pytest.mark.model(TINY)
TEXTS = ["Hubs SPOIL explanations.", " A cat. ", "word " * 600, "Short"]
STORED = Path(__file__).parent / "stored"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PROMPTS = {"prompts": {"query": "find this: ", "document": "a page: "}}


def pipeline(folder, *steps, pooling="mean", include_prompt=True, lower=False, **settings):
    torch.manual_seed(0)
    network = modules.Transformer(TINY, max_seq_length=48, processor_kwargs={"do_lower_case": False})
    pooled = modules.Pooling(128, pooling, include_prompt=include_prompt)
    SentenceTransformer(modules=[network, pooled, *steps], **settings).save(str(folder), create_model_card=False)
    if lower:
        config = json.loads((folder / "sentence_bert_config.json").read_text())
        (folder / "sentence_bert_config.json").write_text(json.dumps(config | {"do_lower_case": True}))


def network(folder, kind, head=AutoModel, **sizes):
    tokenizer = AutoTokenizer.from_pretrained(TINY, model_max_length=48)
    head.from_config(AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=0, **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


TEXT_MODELS = {
    "prompt left out of the pooling": lambda folder: pipeline(folder, include_prompt=False, **PROMPTS),
    "default prompt": lambda folder: pipeline(folder, default_prompt_name="query", **PROMPTS),
    "lower case": lambda folder: pipeline(folder, lower=True),
    "truncated": lambda folder: pipeline(folder, modules.Normalize(), truncate_dim=32),
    "joined poolings": lambda folder: pipeline(folder, pooling=("cls", "max", "weightedmean")),
    "dense": lambda folder: pipeline(folder, modules.Dense(128, 24), modules.Dropout(0.5), modules.Normalize()),
    "causal": lambda folder: network(folder, "llama", transformers.AutoModelForCausalLM, **SMALL),
    "t5": lambda folder: network(folder, "t5", d_model=16, num_layers=1, num_heads=2),
    "bart": lambda folder: network(folder, "bart", d_model=16, encoder_layers=1, decoder_layers=1),
    "static": lambda folder: SentenceTransformer(
        modules=[modules.StaticEmbedding(AutoTokenizer.from_pretrained(TINY), embedding_dim=8)]
    ).save(str(folder), create_model_card=False),
}


def assert_as_the_library(name):
    library = SentenceTransformer(str(name), device="cpu")
    for role, encode in {
        None: library.encode,
        "query": library.encode_query,
        "document": library.encode_document,
    }.items():
        np.testing.assert_allclose(hn.embed(name, TEXTS, role=role), encode(TEXTS), atol=2e-5)


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_each_kind_of_text_model_gives_the_vectors_of_sentence_transformers(kind, tmp_path):
    TEXT_MODELS[kind](tmp_path)
    assert_as_the_library(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.model(name))
        for name in ("sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small")
    ],
)
def test_real_text_models_do_too(name):
    np.testing.assert_allclose(hn.embed(name, TEXTS), SentenceTransformer(name, device="cpu").encode(TEXTS), atol=2e-5)


def test_a_changed_convention_changes_the_fingerprint(tmp_path):
    fingerprints = set()
    for options in ({}, {"include_prompt": False}, {"lower": True}, {"truncate_dim": 8}, {"pooling": "cls"}):
        pipeline(tmp_path, **options)
        fingerprints.add(encoder_fingerprint(hn.PretrainedEncoder(tmp_path)))
    assert len(fingerprints) == 5


def test_training_reaches_a_dense_layer(tmp_path):
    TEXT_MODELS["dense"](tmp_path)
    encoder = hn.PretrainedEncoder(tmp_path)
    before = encoder.layers[0].linear.weight.clone()
    hn.train(encoder, ["a cat", "a dog", "a tax", "a fee"] * 4, [0, 0, 1, 1] * 4, learning_rate=0.01, epochs=9)
    assert not torch.equal(encoder.layers[0].linear.weight, before)


def test_roberta_without_a_stated_limit_is_cut_at_512(tmp_path):
    config = AutoConfig.for_model("roberta", vocab_size=30522, max_position_embeddings=514, **SMALL)
    (model := AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(TINY)).save_pretrained(tmp_path)
    states = model(**tokenizer(TEXTS[2], truncation=True, max_length=512, return_tensors="pt"))[0]
    assert tokenizer.model_max_length > 514
    np.testing.assert_allclose(hn.embed(tmp_path, TEXTS[2:3]), states.mean(dim=1).detach(), atol=1e-5)


@pytest.mark.model(E5)
def test_e5_gets_its_prefix_by_any_path(tmp_path):
    SentenceTransformer(E5, device="cpu").save(str(tmp_path / "my model"))
    expected = hn.embed(E5, ["passage: hubs"])
    for folder in (tmp_path / "my model", snapshot_download(E5, allow_patterns="config.json")):
        np.testing.assert_allclose(hn.embed(folder, ["hubs"], role="document"), expected, atol=1e-5)


@pytest.mark.model("sentence-transformers/all-MiniLM-L6-v2")
def test_offline_a_model_is_whole_or_refused(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    for each in (name, TINY):
        hn.PretrainedEncoder(each)
        cached = Path(snapshot_download(each, allow_patterns="config.json")).parents[1]
        shutil.copytree(
            cached,
            tmp_path / cached.name,
            symlinks=True,
            ignore=shutil.ignore_patterns("modules.json") if each == name else None,
        )
    script = f"import hubnotes as hn; print(hn.PretrainedEncoder({TINY!r}).pooling); hn.PretrainedEncoder({name!r})"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "mean\n" and "modules.json may say how" in done.stderr


def test_missing_weights_and_a_pickled_layer_are_refused(tmp_path):
    TEXT_MODELS["dense"](tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    safetensors.torch.save_file(
        {name: each.clone() for name, each in weights.items() if "layer.1." not in name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"lacks 16 of its weights, such as encoder\.layer\.1"):
        hn.embed(tmp_path, TEXTS)
    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    with pytest.raises(OSError, match="pickle, which is never loaded"):
        hn.embed(tmp_path, TEXTS)


def test_the_audit_takes_the_models_own_metric(tmp_path):
    pd.DataFrame({"text": ["", *hn.load_dataset("news_sample").items[:20]], "id": range(21)}).to_csv(tmp_path / "a.csv")
    pipeline(tmp_path / "dot", similarity_fn_name="dot", **PROMPTS)
    report = audit_files(tmp_path / "a.csv", model=str(tmp_path / "dot"))
    assert report.metric == "dot" and report.gallery.ids[0] == "1"
    assert "left out row 2 (empty text)" in report.read[0] and "the prefix 'a page: '" in report.read[0]
    pipeline(tmp_path / "l1", similarity_fn_name="manhattan")
    with pytest.raises(ValueError, match="meant for the metric manhattan"):
        audit_files(tmp_path / "a.csv", model=str(tmp_path / "l1"))


def test_a_classifier_of_format_1_keeps_the_conventions_that_it_was_fitted_with(tmp_path):
    """It was saved by 0.2.0, which applied neither this model's lower case nor its pooling without the prompt."""
    pipeline(tmp_path / "model", include_prompt=False, lower=True, truncate_dim=32, **PROMPTS)
    expected = json.loads((STORED / "classifier-1-conventions/expected.json").read_text())
    hn.RetrievalClassifier.load(STORED / "classifier-1-conventions", encoder=tmp_path / "model").save(
        tmp_path / "again"
    )
    found = hn.RetrievalClassifier.load(tmp_path / "again").predict_proba(expected["texts"])
    np.testing.assert_allclose(found, expected["probabilities"], atol=1e-3)


def test_a_cache_of_format_1_is_still_found(monkeypatch):
    (stored,) = shutil.copytree(STORED / "vector-cache-1", data_home() / "embeddings").iterdir()
    with closing(sqlite3.connect(stored)) as database:
        (vector,) = database.execute("SELECT vector FROM vectors").fetchone()
    monkeypatch.setattr("hubnotes.encoders.cache.embed", None)
    assert TextVectors(TINY)(["A cat sleeps."]).tobytes() == vector


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(3):
        noise = np.random.default_rng(number).integers(256, size=(30 + 20 * number, 50, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


TOWERS = {"vision_config": {**SMALL, "image_size": 32, "patch_size": 8}, "text_config": SMALL}
VISION_MODELS = {
    "clip": (TOWERS, lambda model, pixels: model.get_image_features(**pixels).pooler_output),
    "siglip": (TOWERS, lambda model, pixels: model.get_image_features(**pixels).pooler_output),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
        lambda model, pixels: model(**pixels).pooler_output,
    ),
    "convnext": ({"hidden_sizes": [8] * 4, "depths": [1] * 4}, lambda model, pixels: model(**pixels).pooler_output),
    "vit": ({**SMALL, "image_size": 32, "patch_size": 8}, lambda model, pixels: model.vit(**pixels)[0][:, 0]),
}


@pytest.mark.parametrize("kind", VISION_MODELS)
def test_each_kind_of_vision_model_gives_its_own_vector(kind, photos, tmp_path):
    sizes, vector_of = VISION_MODELS[kind]
    head = transformers.AutoModelForImageClassification if kind == "vit" else AutoModel
    (model := head.from_config(AutoConfig.for_model(kind, **sizes)).eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    pixels = AutoImageProcessor.from_pretrained(tmp_path)([*map(Image.open, photos)], return_tensors="pt")
    np.testing.assert_allclose(
        hn.embed(picture_encoder(str(tmp_path)), photos), vector_of(model, pixels).detach(), atol=1e-5
    )


@pytest.mark.model("timm/resnet18.a1_in1k")
def test_a_timm_model_gives_timms_vector(photos):
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([prepare(Image.open(photo)) for photo in photos])).detach()
    np.testing.assert_allclose(hn.embed(picture_encoder("timm/resnet18.a1_in1k"), photos), expected, atol=1e-4)


@pytest.mark.model(SIGLIP)
def test_siglip_matches_captions_with_pictures(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for color in (colors := ["blue", "green", "red", "yellow"]):
        Image.new("RGB", (60, 40), color).save(f"photos/{color}.png")
    captions = [f"a plain {color} background" for color in colors]
    pd.DataFrame({"caption": captions, "relevant": [f"{color}.png" for color in colors]}).to_csv("captions.csv")
    assert main(["audit", "photos/", "--queries", "captions.csv", "--model", SIGLIP, "-k", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"][0]["recall"] == 1
    tokens = AutoProcessor.from_pretrained(SIGLIP)(text=captions, padding="max_length", return_tensors="pt")
    expected = AutoModel.from_pretrained(SIGLIP).get_text_features(**tokens).pooler_output.detach()
    np.testing.assert_allclose(hn.embed(SIGLIP, captions), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["Bert", "Roberta", "XLMRoberta", "MPNet"])
def test_the_layers_in_onnx_runtime_give_the_models_own_states(kind, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(vocab_size=99, **sizes)).eval()
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.1 * torch.randn_like(weights)  # biases start at zero, which would hide a lost one
        ids = torch.randint(3, 99, (3, 17))
        true = model(input_ids=ids).last_hidden_state
        assert 0 < (Stack(model)(ids) - true).norm() / true.norm() < 0.05
        monkeypatch.setattr(
            "hubnotes.encoders.onnx_layers._int8_products",
            lambda graph, states, linears, **_: [graph("MatMul", states, each.weight.T) for each in linears],
        )
        torch.testing.assert_close(Stack(model)(ids), true, atol=1e-4, rtol=1e-4)  # only the rounding differs


def test_a_hooked_model_is_never_handed_to_onnx_runtime():
    encoder = hn.PretrainedEncoder("sentence-transformers/all-MiniLM-L6-v2")
    inputs = encoder.prepare(["A cat sleeps."])
    assert encoder.fits_a_stack(inputs)
    encoder.model.encoder.layer[0].output.register_forward_hook(lambda *hooked: 2 * hooked[-1])
    assert not encoder.fits_a_stack(inputs)


def test_an_int8_vector_does_not_depend_on_its_batch_and_never_meets_a_true_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HUBNOTES_DATA", str(tmp_path))
    texts = list(hn.load_dataset("news_sample").items)
    vectors_of = TextVectors("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    true = vectors_of(texts, keep=True)
    vectors_of.use_int8_where_safe(texts)
    alone, together = np.vstack([vectors_of([text]) for text in texts[::9]]), vectors_of(texts, keep=True)
    np.testing.assert_allclose(alone, together[::9], atol=1e-6)
    assert 0.98 < np.vecdot(together, true).min() < 0.99999 and len(list(tmp_path.rglob("*.sqlite"))) == 2
    vectors_of.use_int8_where_safe(["The same words.", "the same  words."])  # the rounding is all that would differ
    assert vectors_of.int8 == [False]
