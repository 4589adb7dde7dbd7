"""One epoch plus embedding, beside a plain float32 PyTorch loop: python benchmarks/training.py

Both sides get the same data, starting word vectors or ImageNet weights, batch size, optimiser and schedule. Accuracy is
that of a cosine vote among 10 neighbours on the held-out tenth. Reading the data and loading the weights are not timed;
tokenising is.
"""

import numpy as np
import torch
import torchvision
from common import report, timed
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import hubnotes as hn
from hubnotes.data.public import load_glove, split_words
from hubnotes.encoders.resnet import IMAGENET_WEIGHTS

IMAGES = 20_000  # a third of Fashion-MNIST, since the plain loop takes minutes


def plain_loop(network, head, optimizer, batch_of, labels, count, batch_size):
    batches = torch.randperm(len(labels)).split(batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(network(batch_of(rows))), torch.from_numpy(labels)[rows]).backward()
        optimizer.step()
        schedule.step()
    network.eval()
    with torch.no_grad():
        return torch.cat([network(batch_of(rows)) for rows in torch.arange(count).split(batch_size)]).numpy()


def plain_resnet():
    network, head = torchvision.models.resnet18(), nn.Linear(512, 2)
    network.load_state_dict(load_file(hf_hub_download(IMAGENET_WEIGHTS, "model.safetensors")))
    network.fc = nn.Identity()

    def run(images, labels):
        pixels = ((torch.from_numpy(images) / 255 - 0.449) / 0.226).permute(0, 3, 1, 2).repeat(1, 3, 1, 1)
        optimizer = torch.optim.SGD([*network.parameters(), *head.parameters()], 0.01, momentum=0.9)
        return plain_loop(network, head, optimizer, pixels.__getitem__, labels, len(images), 128)

    return run


class PlainTextCNN(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(table, freeze=False, padding_idx=0)
        self.filters = nn.ModuleList(nn.Conv1d(table.shape[1], 100, width) for width in (3, 4, 5))

    def forward(self, tokens):
        words = self.words(tokens).mT
        return torch.cat([conv(words).max(dim=2).values.relu() for conv in self.filters], dim=1)


def plain_text_cnn(glove):
    def run(texts, labels):
        words = [split_words(text)[:400] for text in texts]
        vocabulary = {word: row for row, word in enumerate(sorted(set().union(*words[: len(labels)])), start=1)}
        tokens = [torch.tensor([vocabulary.get(word, 0) for word in text]) for text in words]
        table = torch.tensor(glove.reindex([None, *vocabulary]).to_numpy())
        table = torch.where(table.isnan(), 0.06 * torch.randn_like(table), table).index_fill(0, torch.tensor(0), 0)
        network, head = PlainTextCNN(table), nn.Sequential(nn.Dropout(0.5), nn.Linear(300, 2))
        optimizer = torch.optim.Adam([*network.parameters(), *head.parameters()], 0.005)

        def batch_of(rows):
            return nn.utils.rnn.pad_sequence([tokens[row] for row in rows], batch_first=True)

        return plain_loop(network, head, optimizer, batch_of, labels, len(texts), 50)

    return run


def ours(encoder, **settings):
    def run(items, labels):
        hn.train(encoder, items[: len(labels)], labels, epochs=1, device="cpu", progress=False, **settings)
        return hn.embed(encoder, items, device="cpu", progress=False)

    return run


def compare(name, dataset, count, runs):
    dataset = hn.load_dataset(dataset)
    order = np.random.default_rng(0).permutation(len(dataset))[:count]
    items, labels, cut = dataset.items[order], hn.merge_classes(dataset.subclasses)[order], len(order) * 9 // 10
    row = {"encoder": name, "data": dataset.name, "items": len(items)}
    for side, run in runs.items():
        torch.manual_seed(0)
        row[f"{side} seconds"], vectors = timed(lambda run=run: run(items, labels[:cut]))
        row[f"{side} accuracy"] = (
            hn.ExampleClassifier().fit(vectors[:cut], labels[:cut]).score(vectors[cut:], labels[cut:])
        )
    return row | {"ratio": row["plain seconds"] / row["hubnotes seconds"]}


def rows():
    torch.manual_seed(0)
    yield compare("ResNet-18", "fashion_mnist", IMAGES, {"plain": plain_resnet(), "hubnotes": ours(hn.ResNet18())})
    glove = load_glove(50, max_words=50_000)
    runs = {"plain": plain_text_cnn(glove), "hubnotes": ours(hn.TextCNN(glove), learning_rate=0.005)}
    yield compare("text CNN", "20newsgroups", None, runs)


if __name__ == "__main__":
    report("training", rows())
