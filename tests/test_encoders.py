import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import hubnotes as hn
from hubnotes.encoders.fingerprint import encoder_fingerprint
from hubnotes.encoders.losses import TripletLoss
from hubnotes.encoders.small_maps import SmallMapConv, positions_first

PIXELS, DIGIT = load_digits(return_X_y=True)
WORDS = [f"w{number}" for number in range(40)]
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))


def text_cnn():
    return hn.TextCNN(pd.DataFrame(np.random.default_rng(0).normal(size=(40, 6)), index=WORDS), filters=8)


TEXT_ENCODERS = [
    text_cnn,
    pytest.param(lambda: hn.PretrainedEncoder(TINY_BERT), marks=pytest.mark.model(TINY_BERT), id="bert"),
]


def texts(count, words=WORDS, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(words, rng.integers(1, 30))) for _ in range(count)]


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([(3, 1, 1), (3, 2, 1), (1, 2, 0)]))
def test_small_map_convolutions_equal_torchs_with_their_gradients(height, width, shape):
    conv = nn.Conv2d(3, 4, *shape, bias=False).double()
    fast = SmallMapConv(conv, (height, width))
    maps = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    expected, found = positions_first(conv(maps)), fast(positions_first(maps))
    torch.testing.assert_close(found, expected)
    pull = torch.randn_like(found)
    expected_maps, expected_weights = torch.autograd.grad(expected, [maps, conv.weight], pull)
    found_maps, found_taps = torch.autograd.grad(found, [maps, fast.taps], pull)
    torch.testing.assert_close(found_maps, expected_maps)
    by_tap = expected_weights.flatten(2).permute(2, 1, 0)
    torch.testing.assert_close(found_taps, by_tap[fast.live])
    assert not by_tap[~fast.live].any()


@pytest.mark.parametrize("shape", [(32, 32), (28, 36), (64, 64)])
def test_resnet_equals_torchvisions(shape):
    torch.manual_seed(0)
    reference = torchvision.models.resnet18().eval()
    reference.fc = nn.Identity()
    images = torch.rand(3, 3, *shape)
    normalised = torchvision.transforms.functional.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    found = hn.embed(hn.ResNet18(pretrained=False, seed=0), images, device="cpu")
    np.testing.assert_allclose(found, reference(normalised).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("build", "items"),
    [
        (lambda: hn.ResNet18(pretrained=False), np.random.default_rng(0).random((16, 28, 28))),
        (text_cnn, texts(16, [*WORDS[:20], "unlisted"])),
    ],
    ids=["resnet", "text_cnn"],
)
@pytest.mark.filterwarnings("ignore::hubnotes.CollapseWarning")
def test_the_fast_form_trains_to_the_same_weights(build, items, monkeypatch):
    labels, before = np.arange(16) % 2, build().state_dict()
    fast = hn.train(build(), items, labels, epochs=1, device="cpu")
    monkeypatch.setattr(type(fast), "specialised", hn.Encoder.specialised)
    plain = hn.train(build(), items, labels, epochs=1, device="cpu")
    for name, weights in plain.state_dict().items():
        assert not torch.equal(weights, before[name])
        torch.testing.assert_close(fast.state_dict()[name], weights, atol=2e-4, rtol=1e-3)


def test_text_cnn_equals_the_plain_network_with_its_gradients():
    cnn = text_cnn()
    tokens = cnn.prepare(texts(7)).batch(np.arange(7))
    words = F.embedding(F.pad(tokens + 1, (0, 9)), cnn.table, padding_idx=0).mT
    expected, found = torch.cat([conv(words).relu().amax(dim=2) for conv in cnn.filters], dim=1), cnn(tokens)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each.square().sum(), list(cnn.parameters())) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", TEXT_ENCODERS)
def test_a_texts_vector_does_not_depend_on_its_batch(build):
    encoder, sample = build(), [*texts(9), "w1 " * 2000, "日本語"]
    np.testing.assert_allclose(hn.embed(encoder, sample), hn.embed(encoder, sample, batch_size=1), atol=1e-4)
    assert encoder_fingerprint(encoder) == encoder_fingerprint(build())


@pytest.mark.parametrize("build", TEXT_ENCODERS)
def test_text_encoders_learn(build):
    sample, labels = texts(60, WORDS[:20]) + texts(60, WORDS[20:]), ["low"] * 60 + ["high"] * 60
    vectors = hn.embed(hn.train(build(), sample, labels, epochs=8, learning_rate=2e-3, batch_size=16), sample)
    assert hn.identical_subclass_test(hn.knn(vectors), labels) > 0.9


@pytest.mark.model("sentence-transformers/all-MiniLM-L6-v2")
def test_a_sentence_transformers_model_is_pooled_as_it_asks():
    from transformers import AutoModel, AutoTokenizer

    name, text = "sentence-transformers/all-MiniLM-L6-v2", "Hubs spoil explanations."
    states = AutoModel.from_pretrained(name)(**AutoTokenizer.from_pretrained(name)([text], return_tensors="pt"))[0]
    np.testing.assert_allclose(hn.embed(name, [text]), F.normalize(states.mean(dim=1)).detach(), atol=1e-5)


@pytest.mark.model(TINY_BERT)
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}), ("t5", {"d_model": 16, "num_layers": 1, "num_heads": 2})],
)
def test_decoders_and_encoder_decoders_work_from_a_folder_but_never_from_a_pickle(kind, sizes, tmp_path):
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(TINY_BERT).save_pretrained(tmp_path)
    np.testing.assert_allclose(hn.embed(tmp_path, texts(5)), hn.embed(tmp_path, texts(5), batch_size=1), atol=1e-4)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        hn.embed(tmp_path, texts(5))


@pytest.mark.model("intfloat/e5-small-v2")
def test_a_models_query_and_document_prefixes_are_applied():
    name = "intfloat/e5-small-v2"
    expected = hn.embed(name, ["query: hubs", "passage: hubs"])
    found = [hn.embed(name, ["hubs"], role=role)[0] for role in ("query", "document")]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("metric", "first", "second"),
    [("euclidean", 5 - 2 + 1, 0), ("cosine", 0 + 1 + 1, 0 + 0 + 1), ("dot", 0 + 15 / 2 + 1, 0 + 0 + 1)],
)
def test_triplet_loss_is_the_mean_over_both_anchors(metric, first, second):
    vectors, labels = torch.tensor([[3.0, 0], [0, 4], [5, 0]]), torch.tensor([0, 0, 1])
    assert TripletLoss(metric, 1.0)(vectors, labels).item() == pytest.approx((first + second) / 2)


@pytest.mark.parametrize(
    ("loss", "metric"),
    [("cross_entropy", "cosine"), ("triplet", "euclidean"), ("triplet", "cosine"), ("triplet", "dot")],
)
def test_any_module_learns_under_each_loss(loss, metric):
    encoder = hn.train(
        perceptron(), PIXELS[:1500], DIGIT[:1500] % 2, loss=loss, metric=metric, epochs=10, learning_rate=0.02
    )
    vectors = hn.embed(encoder, PIXELS)
    classifier = hn.ExampleClassifier(metric=metric).fit(vectors[:1500], DIGIT[:1500] % 2)
    assert classifier.score(vectors[1500:], DIGIT[1500:] % 2) > 0.92


def test_the_seed_decides_the_result_and_leaves_the_callers_state_alone():
    start = perceptron()
    state = torch.get_rng_state()
    first, again, other = (
        hn.embed(hn.train(copy.deepcopy(start), PIXELS, DIGIT, seed=seed), PIXELS) for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()
    assert torch.equal(state, torch.get_rng_state())


def test_divergence_is_an_error_and_the_weights_come_back():
    encoder = hn.ResNet18(pretrained=False)
    before = copy.deepcopy(encoder.state_dict())
    with pytest.raises(hn.DivergenceError, match="learning_rate"):
        hn.train(encoder, PIXELS[:32].reshape(-1, 8, 8) / 16, DIGIT[:32], learning_rate=1e30, batch_size=8)
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("loss", ["cross_entropy", "triplet"])
def test_collapse_is_reported(loss):
    with pytest.warns(hn.CollapseWarning, match="collapsed"):
        hn.train(perceptron(), np.ones_like(PIXELS), DIGIT, loss=loss, epochs=1)


def test_images_in_any_layout_give_the_same_vectors():
    encoder = hn.ResNet18(pretrained=False)
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    expected = hn.embed(encoder, images)
    for form in (
        images / 255,
        images.astype(int),
        torch.tensor(images).permute(0, 3, 1, 2),
        [*map(Image.fromarray, images)],
    ):
        np.testing.assert_allclose(hn.embed(encoder, form), expected, atol=1e-4)
    assert encoder.training  # embedding leaves the mode as it was


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hn.train(perceptron(), PIXELS, DIGIT[:5]), "labels has 5 entries.*1797"),
        (lambda: hn.train(perceptron(), PIXELS, DIGIT * 0), "one class"),
        (lambda: hn.train(perceptron(), PIXELS, DIGIT, loss="tripplet"), "Did you mean 'triplet'"),
        (lambda: hn.train(perceptron(), PIXELS, DIGIT, margin=2), "no use under this loss"),
        (lambda: hn.train(perceptron(), PIXELS, DIGIT, epochs=0), "epochs must be at least 1"),
        (lambda: hn.train(perceptron(), PIXELS[:9], DIGIT[:9], loss="triplet"), "No batch held"),
        (lambda: hn.train(perceptron(), PIXELS, DIGIT, device="gpu"), "device must be"),
        (lambda: hn.train(hn.ResNet18, PIXELS, DIGIT), "torch module"),
        (lambda: hn.embed(perceptron(), [[1.0] * 64, [np.nan] * 64]), "row 1 contains NaN"),
        (lambda: hn.embed(hn.ResNet18(pretrained=False), PIXELS.reshape(-1, 8, 8)), "row 0 has pixels from 0 to 15"),
        (lambda: hn.embed(hn.ResNet18(pretrained=False), PIXELS), r"shape \(1797, 64\)"),
        (lambda: hn.embed(text_cnn(), ["w1", " "]), "row 1 is empty"),
        (lambda: hn.embed(text_cnn(), "w1"), r"pass \[text\]"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("native", [True, False])
def test_bfloat16_trains_alike_and_only_on_a_processor_that_has_it(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    images, labels, vectors = PIXELS[:64].reshape(-1, 8, 8) / 16, DIGIT[:64] % 2, {}
    for bfloat16 in (False, True):
        settings = {"epochs": 1, "learning_rate": 0.001, "bfloat16": bfloat16, "device": "cpu"}
        encoder = hn.train(hn.ResNet18(pretrained=False), images, labels, **settings)
        assert {weights.dtype for weights in encoder.parameters()} == {torch.float32}
        vectors[bfloat16] = hn.embed(encoder, images, device="cpu")
    error = np.linalg.norm(vectors[True] - vectors[False]) / np.linalg.norm(vectors[False])
    assert 0 < error < 0.05 if native else error == 0
