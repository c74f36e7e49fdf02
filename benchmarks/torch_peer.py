"""The twins of `models.py` under PyTorch's DistributedDataParallel and FSDP2. Only its own workers import this."""

import itertools
import os
import socket

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.sizes import (
    DENSE_FEATURES,
    HEADS,
    LAYERS,
    RESNET_STAGES,
    STACK_DEPTH,
    STACK_WIDTH,
    TABLE_ROWS,
    TOKENS,
    WIDTH,
    WORDS,
)


def _dense(*widths):
    layers = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(TOKENS, WIDTH)
        blocks = (nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS))
        self.rest = nn.Sequential(*blocks, nn.Linear(WIDTH, WORDS))

    def forward(self, words, places):
        return self.rest(self.words(words) + self.places(places))


def _convolved(before, filters, size=3, stride=1):
    return nn.Sequential(nn.Conv2d(before, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


class Block(nn.Module):
    def __init__(self, before, filters, stride):
        super().__init__()
        self.branch = nn.Sequential(_convolved(before, filters, 3, stride), nn.ReLU(), _convolved(filters, filters))
        self.shortcut = nn.Identity() if stride == 1 else _convolved(before, filters, 1, stride)

    def forward(self, given):
        return torch.relu(self.branch(given) + self.shortcut(given))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        befores = [16, *(filters for filters, _ in RESNET_STAGES)]
        blocks = (Block(before, *stage) for before, stage in zip(befores, RESNET_STAGES))
        self.body, self.head = nn.Sequential(_convolved(3, 16), nn.ReLU(), *blocks), nn.Linear(64, 10)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.head(self.body(images.permute(0, 3, 1, 2)).mean((2, 3)))


class Recommender(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 16, sparse=sparse) for rows in TABLE_ROWS)
        self.rest = _dense(DENSE_FEATURES + 16 * len(TABLE_ROWS), 512, 256, 2)

    def forward(self, numbers, *ids):
        return self.rest(torch.cat([numbers, *(table(own) for table, own in zip(self.tables, ids))], 1))


def _optimizers(kind, model):
    """Fused, but for sparse tables, which have no fused form."""
    tables = [each.weight for each in model.modules() if getattr(each, "sparse", False)]
    dense = [each for each in model.parameters() if all(each is not table for table in tables)]
    options = {"lr": 0.001, **{"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.1}}.get(kind, {})}
    make = getattr(torch.optim, kind)
    return [make(dense, fused=True, **options), *([make(tables, **options)] if tables else [])]


def join(address, rank, size):
    torch.set_num_threads(1)
    on_bridge = address.startswith("10.") and "eth0" in dict(socket.if_nameindex()).values()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if on_bridge else "lo"
    torch.distributed.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=size)


def prepare(name, optimizer, batches, low_rank):
    """Returns the step, and how many numbers it trains. With `low_rank`, PowerSGD of that rank compresses."""
    # Only Adagrad does the same arithmetic on a sparse gradient as on a dense one.
    makers = {"mlp": lambda: _dense(784, 1024, 1024, 10), "recommender": lambda: Recommender(optimizer == "Adagrad")}
    model = {**makers, "transformer": Transformer, "resnet": ResNet}[name]()
    # With the default, several buckets, a worker crashes on Gloo once the hook starts.
    options = {"bucket_cap_mb": 1000} if low_rank else {}
    shared = nn.parallel.DistributedDataParallel(
        model, broadcast_buffers=False, gradient_as_bucket_view=True, **options
    )
    if low_rank:
        shared.register_comm_hook(PowerSGDState(None, low_rank, start_powerSGD_iter=2), powerSGD_hook)
    optimizers = _optimizers(optimizer, model)
    feed = itertools.cycle([([torch.tensor(x) for x in inputs], torch.tensor(y).long()) for inputs, y in batches])

    def step():
        inputs, classes = next(feed)
        shared.zero_grad()
        nn.functional.cross_entropy(shared(*inputs).flatten(0, -2), classes.flatten()).backward()
        for each in optimizers:
            each.step()

    return step, sum(each.numel() for each in model.parameters())


def _stack(depth, width):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)))


def prepare_sharded(name, batches):
    """Returns the step under FSDP2, with a group for each block. The model is never whole, as its manual advises."""
    makers = {"stack": lambda: _stack(STACK_DEPTH, STACK_WIDTH), "small stack": lambda: _stack(1, 8)}
    with torch.device("meta"):
        model = {**makers, "transformer": Transformer}[name]()
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for block in [*(model.rest if name == "transformer" else model), model]:
        fully_shard(block, mesh=mesh)
    model.to_empty(device="cpu")
    for each in model.parameters():
        nn.init.uniform_(each.to_local(), -0.03, 0.03)
    optimizer = torch.optim.Adam(model.parameters(), 0.001, fused=True)
    feed = itertools.cycle([([torch.tensor(x) for x in inputs], torch.tensor(y)) for inputs, y in batches])

    def step():
        inputs, wanted = next(feed)
        optimizer.zero_grad()
        if name == "transformer":
            nn.functional.cross_entropy(model(*inputs).flatten(0, -2), wanted.long().flatten()).backward()
        else:
            nn.functional.mse_loss(model(*inputs), wanted).backward()
        optimizer.step()

    return step
