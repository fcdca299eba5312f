"""Fill in hidden characters from both sides with a dilated convolutional network."""

import os
import string
from pathlib import Path

import torch
from torch import nn, optim

SYMBOLS = " \n,." + string.ascii_lowercase
UNKNOWN = len(SYMBOLS)
MASK = UNKNOWN + 1

CHANNELS = 32
CROP = 32
BATCH = 12
MASK_RATE = 0.2
EPOCHS = 3
STEPS_PER_EPOCH = 100
LR = 0.25


class Cloze:
    """Random crops of a text, with some characters hidden afresh each time."""

    def __init__(self, text):
        table = {char: code for code, char in enumerate(SYMBOLS)}
        self.codes = torch.tensor([table.get(char, UNKNOWN) for char in text.lower()])

    def sample(self, count):
        starts = torch.randint(0, len(self.codes) - CROP, (count, 1))
        clean = self.codes[starts + torch.arange(CROP)]
        hidden = torch.rand(clean.shape) < MASK_RATE
        return torch.where(hidden, MASK, clean), clean, hidden


def get_splits():
    text = Path(os.environ["CASE_DATA"]).read_text(encoding="utf-8")
    return Cloze(text[:120000]), Cloze(text[-20000:])


class ResidualUnit(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.conv = nn.Conv1d(
            channels, channels, 3, padding=dilation, dilation=dilation, bias=False
        )
        self.bn = nn.BatchNorm1d(channels, momentum=0.1)
        self.act = nn.LeakyReLU(0.1)

    def forward(self, features):
        out = self.conv(features)
        out = self.act(self.bn(out))
        return features + out


class ClozeNet(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.lookup = nn.Embedding(MASK + 1, channels)
        self.body = nn.Sequential(*(ResidualUnit(channels, dilation) for dilation in (1, 1, 2)))
        self.classifier = nn.Linear(channels, UNKNOWN + 1)

    def forward(self, codes):
        features = self.lookup(codes).permute(0, 2, 1)
        features = self.body(features)
        return self.classifier(features.permute(0, 2, 1))


def weights_init(layer):
    if isinstance(layer, nn.Conv1d):
        nn.init.kaiming_normal_(layer.weight, a=0.1, mode="fan_out")
    elif isinstance(layer, nn.Embedding):
        layer.weight.data.normal_(0.0, 0.3)
    elif isinstance(layer, nn.BatchNorm1d):
        layer.weight.data.fill_(0.5)


class AverageMeter:
    def __init__(self):
        self.total = 0.0
        self.count = 0

    def update(self, value, n):
        self.total += value * n
        self.count += n

    @property
    def average(self):
        return self.total / max(self.count, 1)


def cloze_loss(scores, clean, hidden):
    return nn.functional.cross_entropy(scores[hidden], clean[hidden])


def train(net, dataset, sgd, decay):
    net.train()
    meter = AverageMeter()
    for _ in range(STEPS_PER_EPOCH):
        corrupted, clean, hidden = dataset.sample(BATCH)
        sgd.zero_grad()
        loss = cloze_loss(net(corrupted), clean, hidden)
        loss.backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.25)
        sgd.step()
        decay.step()
        meter.update(loss.item(), int(hidden.sum()))
    return meter.average


@torch.no_grad()
def test(net, batch):
    net.eval()
    corrupted, clean, hidden = batch
    guesses = net(corrupted).argmax(dim=2)
    return 100.0 * guesses.eq(clean)[hidden].float().mean().item()


def checkpoint(net, sgd, epoch, accuracy):
    state = {"net": net.state_dict(), "sgd": sgd.state_dict(), "epoch": epoch, "acc": accuracy}
    torch.save(state, "cloze_last.pth")


def main():
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    train_set, test_set = get_splits()
    test_batch = test_set.sample(128)
    net = ClozeNet(CHANNELS)
    net.apply(weights_init)
    sgd = optim.SGD(net.parameters(), LR, momentum=0.9, weight_decay=1e-4, nesterov=True)
    iterations = EPOCHS * STEPS_PER_EPOCH
    decay = optim.lr_scheduler.PolynomialLR(sgd, total_iters=iterations, power=1.0)
    for epoch in range(EPOCHS):
        train_loss = train(net, train_set, sgd, decay)
        accuracy = test(net, test_batch)
        print(f"Epoch {epoch} | Loss: {train_loss:.3f} | Acc: {accuracy:.1f}%")
        checkpoint(net, sgd, epoch, accuracy)


if __name__ == "__main__":
    main()
