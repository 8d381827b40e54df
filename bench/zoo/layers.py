"""Models of kinds that torchvision, timm and transformers lack, at the sizes that people use."""

import itertools

import torch
from torch import Tensor, nn


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


def mlp(*widths: int) -> nn.Module:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


class Partial(nn.Module):
    """A stage that passes half its channels through bottlenecks, and joins every step."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = conv(inputs, outputs), conv((2 + depth) * half, outputs)
        self.steps = nn.ModuleList(
            nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]) if self.residual else step(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Of the size of the smallest YOLOs, up to the boxes and scores of every position."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(conv(width // 2, width, 3, 2), Partial(width, width, depth, True))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.pool, self.widen = conv(256, 128), nn.MaxPool2d(5, 1, 2), conv(512, 256)
        self.up = nn.ModuleList([Partial(384, 128, 1), Partial(192, 64, 1)])
        self.shrink = nn.ModuleList([conv(64, 64, 3, 2), conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([Partial(192, 128, 1), Partial(384, 256, 1)])
        self.heads = nn.ModuleList(
            nn.Sequential(conv(width, own, 3), conv(own, own, 3), nn.Conv2d(own, own, 1))
            for width in (64, 128, 256)
            for own in (64, 80)
        )

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pooled = [self.narrow(levels[4])]
        for _ in range(3):
            pooled.append(self.pool(pooled[-1]))
        levels = [levels[2], levels[3], self.widen(torch.cat(pooled, 1))]
        for at, stage in zip((1, 0), self.up, strict=True):
            larger = nn.functional.interpolate(levels[at + 1], scale_factor=2.0)
            levels[at] = stage(torch.cat([larger, levels[at]], 1))
        for at, (shrink, stage) in enumerate(zip(self.shrink, self.down, strict=True)):
            levels[at + 1] = stage(torch.cat([shrink(levels[at]), levels[at + 1]], 1))
        found = [head(levels[at // 2]).flatten(2) for at, head in enumerate(self.heads)]
        bins = torch.cat(found[::2], 2).unflatten(1, (4, 16)).softmax(2)
        sides = (bins * torch.arange(16.0).unsqueeze(1)).sum(2)
        return torch.cat([sides, torch.cat(found[1::2], 2).sigmoid()], 1)


class Upscaler(nn.Module):
    """The baseline EDSR, which doubles an image."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, 64, 3, 1, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1))
            for _ in range(16)
        )
        self.last = nn.Sequential(
            nn.Conv2d(64, 256, 3, 1, 1), nn.PixelShuffle(2), nn.Conv2d(64, 3, 3, 1, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = skipped = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x + skipped)


class Stylizer(nn.Module):
    """Fast style transfer: reflected padding, instance norm and resizing."""

    def __init__(self) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
            own = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
            return [own, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

        double = nn.Upsample(scale_factor=2.0)
        self.down = nn.Sequential(*layer(3, 32, 9), *layer(32, 64, 3, 2), *layer(64, 128, 3, 2))
        self.blocks = nn.ModuleList(
            nn.Sequential(*layer(128, 128, 3), *layer(128, 128, 3)[:2]) for _ in range(5)
        )
        self.up = nn.Sequential(
            double, *layer(128, 64, 3), double, *layer(64, 32, 3), layer(32, 3, 9)[0]
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        for block in self.blocks:
            x = x + block(x)
        return self.up(x)


class Tagger(nn.Module):
    """Labels each step of a sequence."""

    def __init__(self, cell: nn.RNNBase) -> None:
        super().__init__()
        self.cell, self.head = cell, nn.Linear(cell.hidden_size * (1 + cell.bidirectional), 32)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(x)[0])


class Recommender(nn.Module):
    """A DLRM: a table for each of 26 features, whose rows meet in dot products."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(10_000, 64) for _ in range(26))
        self.bottom, self.top = mlp(13, 512, 256, 64), mlp(64 + 351, 512, 256, 1)
        rows, columns = torch.tril_indices(27, 27, -1)
        self.pairs = nn.Buffer(27 * rows + columns)

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        rows = torch.stack([dense, *(it(ids[:, at]) for at, it in enumerate(self.tables))], 1)
        products = (rows @ rows.transpose(1, 2)).flatten(1)[:, self.pairs]
        return self.top(torch.cat([dense, products], 1))
