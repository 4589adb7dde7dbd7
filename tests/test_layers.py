"""Joined layers, against what torch and transformers give for the same layers."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer

import hubnotes as hn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = list(hn.load_dataset("news_sample").items)


def test_resnet_joins_its_four_stages():
    resnet, images = hn.ResNet18(pretrained=False).eval(), np.random.default_rng(0).random((5, 32, 32), dtype="f")
    with torch.no_grad():
        maps, stages = resnet.stem(torch.from_numpy(images)[:, None]), []
        for first, side, weight in [(0, 4, 1), (2, 2, 1), (4, 2, 1), (6, 1, 0.5)]:
            maps = resnet.blocks[first : first + 2](maps)
            stages.append(weight * F.normalize(F.adaptive_avg_pool2d(maps, side).flatten(1)))
    np.testing.assert_allclose(hn.embed(resnet, images, layers=True), torch.cat(stages, dim=1), atol=1e-6)


@pytest.mark.model(MINILM)
def test_a_hugging_face_model_joins_its_hidden_states_without_the_padding():
    encoder, tokenizer, model = (
        hn.PretrainedEncoder(MINILM),
        *(each.from_pretrained(MINILM) for each in (AutoTokenizer, AutoModel)),
    )
    joined = hn.embed(encoder, TEXTS, layers=True, device="cpu")
    for row in (0, 50, 143):
        with torch.no_grad():
            states = model(**tokenizer(TEXTS[row], return_tensors="pt"), output_hidden_states=True).hidden_states
        expected = torch.cat([F.normalize(states[layer].mean(dim=1)) for layer in (2, 4, 6)], dim=1)
        np.testing.assert_allclose(joined[row], expected[0], atol=1e-5)
    assert encoder.fits_a_stack(encoder.prepare(TEXTS[:1]))  # no hook is left behind


def test_the_text_cnn_knows_its_words_in_any_batch():
    words = ["the", "cat", "dog", "sat", "barked"]
    cnn = hn.TextCNN(pd.DataFrame(np.random.default_rng(0).normal(size=(5, 8)), index=words), filters=4)
    texts = ["the cat sat", "sat the cat the cat", "dog barked", "the zebra barked at the dog all night"]
    joined = hn.embed(cnn, texts, layers=True)
    np.testing.assert_allclose(joined, np.vstack([hn.embed(cnn, [text], layers=True) for text in texts]), atol=1e-6)
    bags = hn.embed(cnn, texts, layers="words")
    np.testing.assert_allclose(bags[:3] @ bags[0], [1, 1, 0], atol=1e-6)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.unused = nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)

    def forward(self, batch):
        return self.twice(self.twice(self.first(batch)))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (True, "from: first, twice, unused, output"),
        (["frist"], "Did you mean 'first'"),
        (["twice"], "more than once"),
        (["unused"], "never runs"),
        ({"first": -1}, "weight of first"),
        ([], "empty"),
        (3, "layers must be"),
    ],
)
def test_a_bad_layer_is_named_and_leaves_no_hook(layers, cause):
    network = Odd()
    with pytest.raises((ValueError, TypeError), match=cause):
        hn.embed(network, np.ones((2, 3)), layers=layers)
    assert not any(layer._forward_hooks for layer in network.modules())
