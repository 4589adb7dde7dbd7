"""A real GPU against the processor. The other tests use one too where there is one, but only by choice."""

import numpy as np
import pytest
import torch

import hubnotes as hn

TINY = "google/bert_uncased_L-2_H-128_A-2"
pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"), pytest.mark.model(TINY)]

NEWS, DIGITS = hn.load_dataset("news_sample"), hn.load_dataset("digits")
ENCODERS = {"resnet": (hn.ResNet18, DIGITS), "bert": (lambda: hn.PretrainedEncoder(TINY), NEWS)}
CLASSIFIERS = {"default": {}, "paper": {"reader": TINY, "n_documents": 3, "epochs": 8, "learning_rate": 5e-4}}


@pytest.mark.parametrize("layers", [None, True])
@pytest.mark.parametrize("name", ENCODERS)
def test_cuda_embeds_as_the_processor_does(name, layers):
    make, dataset = ENCODERS[name]
    right, found = (hn.embed(make(), dataset.items, layers=layers, device=each) for each in ("cpu", "cuda"))
    assert np.linalg.norm(found - right) < 0.01 * np.linalg.norm(right)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("loss", ["cross_entropy", "triplet"])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_training_on_cuda_learns_and_repeats(name, loss, bfloat16):
    make, dataset = ENCODERS[name]

    def trained():
        settings = {"loss": loss, "epochs": 5, "learning_rate": 1e-3 if name == "bert" else None, "bfloat16": bfloat16}
        return hn.embed(hn.train(make(), dataset.items, dataset.subclasses, device="cuda", **settings), dataset.items)

    def agreement(vectors):
        return np.mean(dataset.subclasses[hn.knn(vectors, k=5).indices] == dataset.subclasses[:, None])

    vectors = trained()
    assert agreement(vectors) > agreement(hn.embed(make(), dataset.items))
    np.testing.assert_allclose(trained(), vectors, atol=1e-3)


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_a_classifier_fitted_on_cuda_answers_alike_on_the_processor(model, tmp_path):
    classifier = hn.RetrievalClassifier(encoder=TINY, device="cuda", cache=False, **CLASSIFIERS[model])
    classifier.fit(NEWS.items[::4], NEWS.classes[::4], corpus=NEWS.items[1::2]).save(tmp_path / "saved")
    loaded, new = hn.RetrievalClassifier.load(tmp_path / "saved", device="cpu"), NEWS.items[2::4]
    np.testing.assert_allclose(loaded.predict_proba(new), classifier.predict_proba(new), atol=1e-3)
