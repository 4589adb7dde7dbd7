"""A GPU that was chosen automatically and fails. The processor stands in for it."""

import numpy as np
import pytest
import torch
from torch import nn

import hubnotes as hn
from hubnotes.encoders import embedding
from hubnotes.runtime import devices
from hubnotes.search import exact, gpu

ROWS = np.random.default_rng(0).normal(size=(3000, 24)).astype(np.float32)


@pytest.fixture
def with_gpu(monkeypatch):
    monkeypatch.setattr(exact, "_has_cuda", lambda: True)
    monkeypatch.setattr(exact, "_WORTH_A_GPU", 0)
    monkeypatch.setattr(gpu, "pick_device", lambda _: torch.device("cpu"))


def full(*_):
    raise torch.OutOfMemoryError("out of memory")


def wrong(queries, items):
    return -queries.float() @ items.float().T


FAULTS = {
    "full": full,
    "wrong products": wrong,
    "wrong only in large batches": lambda queries, items: wrong(queries, items) * (1 if len(queries) > 50 else -1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_processor_takes_over_a_search(fault, with_gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_product", FAULTS[fault])
    with pytest.warns(UserWarning, match="processor takes over"):
        assert (hn.knn(ROWS).indices == hn.knn(ROWS, device="cpu").indices).all()


@pytest.mark.filterwarnings("error")
def test_a_sound_gpu_is_kept_and_one_that_was_asked_for_fails_aloud(with_gpu, monkeypatch):
    assert (hn.knn(ROWS, reduction="csls").indices == hn.knn(ROWS, reduction="csls", device="cpu").indices).all()
    monkeypatch.setattr(gpu, "_product", full)
    with pytest.raises(torch.OutOfMemoryError):
        hn.knn(ROWS, device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA fails")
def test_the_processor_takes_over_embedding_and_training(monkeypatch):
    monkeypatch.setattr(devices, "_cuda_works", lambda: True)
    network, labels = nn.Linear(24, 4), ROWS[:, 0] > 0
    with pytest.warns(UserWarning, match="processor takes over"):
        assert (hn.embed(network, ROWS) == hn.embed(network, ROWS, device="cpu")).all()
    with pytest.warns(UserWarning, match="processor takes over"):
        vectors = hn.embed(hn.train(network, ROWS, labels, learning_rate=0.05), ROWS, device="cpu")
    assert hn.identical_subclass_test(hn.knn(vectors), labels) > 0.9


def test_other_vectors_on_the_gpu_are_noticed():
    class Unsteady(hn.Encoder):
        def forward(self, batch):
            return torch.rand_like(batch)

    with pytest.raises(RuntimeError, match="other vectors"):
        embedding._check_against_processor(Unsteady(), Unsteady().prepare(ROWS), torch.device("cpu"))


def test_seeding_the_processor_leaves_cudnn_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "flags", full)
    assert hn.embed(hn.ResNet18(pretrained=False), np.zeros((1, 32, 32)), device="cpu").shape == (1, 512)
