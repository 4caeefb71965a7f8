"""Plain modules that each do something a compiler could get wrong. `inputs(rows)` draws a call's tensors."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models import randomise
from tests.oracle import backward_through

WIDTH = 16


def build(kind, seed=0, **options):
    torch.manual_seed(seed)
    return randomise(kind(**options), seed)


def draw(kind, seed, rows=3):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind.inputs(rows)


def linears(count):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))


class OnVectors(nn.Module):
    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, WIDTH),)


class GptBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        rows, length, width = x.shape
        parts = self.qkv(self.before_attention(x)).split(width, dim=2)
        q, k, v = (part.view(rows, length, 2, width // 2).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(rows, length, width))
        return x + self.mlp(self.before_mlp(x))


class Gpt(nn.Module):
    """In the manner of nanoGPT: a tied head, -1 for ignored targets, and both logits and loss returned."""

    def __init__(self, width=32):
        super().__init__()
        self.words, self.places = nn.Embedding(53, width), nn.Embedding(32, width)
        self.blocks = nn.ModuleList(GptBlock(width) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 53, bias=False)
        self.words.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.words(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    @staticmethod
    def inputs(rows):
        targets = torch.randint(53, (rows, rows + 6))
        targets[0, :2] = -1
        return torch.randint(53, targets.shape), targets


class Mlp(nn.Module):
    """Its input requires a gradient."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers, self.dropout, self.head = linears(3), nn.Dropout(dropout), nn.Linear(WIDTH, 5)
        self.gain = 1.0

    def forward(self, x, scale=1.0):
        for layer in self.layers:
            x = x + self.dropout(torch.tanh(layer(x)))
        return self.head(x) * scale * self.gain

    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, WIDTH, requires_grad=True),)


class ConvNet(nn.Module):
    """Running statistics, and convolution biases whose true gradient is zero."""

    def __init__(self):
        super().__init__()
        stages = [[nn.Conv2d(n, 6, 3, padding=1), nn.BatchNorm2d(6), nn.SiLU()] for n in (3, 6, 6)]
        self.stages, self.head = nn.Sequential(*(nn.Sequential(*s) for s in stages)), nn.Linear(6, 4)

    def forward(self, images):
        return self.head(self.stages(images).mean((2, 3)))

    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, 3, 8, 8),)


class InPlace(OnVectors):
    """Writes through views, and to a value that an earlier layer made."""

    def __init__(self):
        super().__init__()
        self.layers = linears(3)

    def forward(self, x):
        total = torch.zeros_like(x)
        for layer in self.layers:
            y = layer(x)
            left = y[:, :4]
            y[:, 4:8] = x[:, :4] * 2
            y[:, -1] = 0.5
            y += x
            left.mul_(3)
            total[:, 2:6] += left
            x = F.relu(y, inplace=True)
        return x + total


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long), persistent=False)

    def forward(self, x):
        # The gradient depends on both buffers, so recomputing from their updated values shows.
        y = torch.tanh(self.linear(x - self.mean) / (1 + self.calls))
        if self.training:
            with torch.no_grad():
                self.mean.mul_(0.5).add_(x.mean(0), alpha=0.5)
                self.calls += 1
        return x + y


class RunningBuffers(OnVectors):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Centre(), Centre(), Centre())

    def forward(self, x):
        return self.layers(x)


class Reordered(OnVectors):
    """Layers out of their declared order, one of them twice, with a skip over several."""

    def __init__(self):
        super().__init__()
        self.head, self.layers, self.stem = nn.Linear(WIDTH, 3), linears(4), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = skip = self.stem(x)
        for index in (2, 0, 3, 0, 1):
            x = x + torch.tanh(self.layers[index](x))
        return {"scores": self.head(x * skip), "features": [skip, x]}


class Zipped(OnVectors):
    """One layer's parts in separate lists, and a weight read outside its module."""

    def __init__(self):
        super().__init__()
        self.linears, self.norms = linears(3), nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.gates = nn.ParameterList(torch.randn(WIDTH) for _ in range(3))

    def forward(self, x):
        for linear, norm, gate in zip(self.linears, self.norms, self.gates, strict=True):
            x = x + gate * torch.tanh(linear(norm(x)))
        return x @ self.linears[0].weight


class TiedLinears(OnVectors):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = nn.Linear(WIDTH, 96), nn.Linear(96, 96), nn.Linear(96, 96)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(torch.tanh(self.first(self.stem(x))))


class FewRows(OnVectors):
    """Weights of 1, 6 and 7 rows and a scalar, so that some ranks own nothing of them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(WIDTH, 7), nn.Linear(7, 6), nn.Linear(6, 1)])
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return x * self.scale


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = linears(3)

    def forward(self, x, detour):
        return x + torch.tanh(self.always(self.sometimes(x) if detour else x))


class Branching(OnVectors):
    """Optional and unused weights, both within layers and as whole layers."""

    def __init__(self):
        super().__init__()
        self.layers, self.spare = nn.ModuleList([Branch(), Branch()]), linears(2)

    def forward(self, x, detour=False):
        for layer in self.layers:
            x = layer(x, detour)
        return self.spare[0](x) if detour else x


class MaskedLayer(nn.Linear):
    def forward(self, x, mask):
        y = super().forward(x)
        if mask is None:
            mask = F.dropout(torch.ones_like(y), 0.25, self.training)
        return x + torch.tanh(y * mask), mask


class ShownDropout(OnVectors):
    """Returns its dropout masks, and takes them back, so that the oracle can replay a random call."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(MaskedLayer(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, masks=(None, None, None)):
        drawn = []
        for layer, given in zip(self.layers, masks, strict=True):
            x, mask = layer(x, given)
            drawn.append(mask)
        return x, torch.stack(drawn)


def call(kind, seed=0, backward=True, **keywords):
    """A step of one call, with a different number of rows on each rank. It returns inputs' gradients too."""

    def step(model, data_rank):
        inputs = draw(kind, 10 * seed + data_rank, rows=3 + (seed + data_rank) % 3)
        outputs = model(*inputs, **keywords)
        if backward:
            backward_through(outputs)
        return outputs, [tensor.grad for tensor in inputs]

    return step
