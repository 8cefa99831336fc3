"""torch.nn's layers and losses, and the functions that models are joined with, each with inputs."""

import math

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

torch.manual_seed(0)
normal = torch.randn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def channels_last(*shape):
    return normal(shape).movedim(1, -1).contiguous().movedim(-1, 1)


def classes(*shape, ignored=None):
    """From 0 to 6, with every third one ignored."""
    labels = torch.randint(7, shape)
    if ignored is not None:
        labels.view(-1)[::3] = ignored
    return labels


def encoder(**settings):
    return nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True, **settings)


def written(x, index, values):
    y = x * 2
    y[index] = values
    return y


def attention(**settings):
    return lambda *arrays: F.scaled_dot_product_attention(*arrays, **settings)


ROWS, IMAGES, WORDS = normal(24, 16), normal(6, 8, 5, 7), normal(3, 10, 32)
LAST, LOGITS, WEIGHTS = channels_last(6, 8, 5, 7), 3 * normal(12, 7), torch.rand(7) + 0.5
PAIR, ODDS = (normal(9, 5), normal(9, 5)), (torch.rand(9, 5) * 0.9 + 0.05, torch.rand(9, 5))
HEADS, FEWER = normal(3, 2, 4, 8, 16), normal(2, 2, 2, 8, 16)
IS_PADDING = torch.arange(10) >= torch.tensor([10, 6, 1])[:, None]
BLIND = (torch.rand(8, 8) < 0.6) & (torch.arange(8)[:, None] != 3)  # Query 3 sees no key.
REPEATED, DISTINCT = torch.tensor([2, 0, 2, 5]), torch.tensor([4, 0, 3])
PLACES = torch.rand(20, 16).argsort(1)[:, :3]

# fmt: off
# Each of these is one oprt program, with nothing left to torch.
LAYERS = {
    "linear": (nn.Linear(32, 24), WORDS),
    "linear of a vector": (nn.Linear(16, 8, bias=False), ROWS[0]),
    "linear of nothing": (nn.Linear(16, 8), ROWS[:0]),
    "matmul with broadcasting": (torch.matmul, normal(2, 1, 5, 8), normal(3, 8, 4)),
    "dot of mv": (lambda a, x, y: torch.dot(a.mv(x), y), ROWS, normal(16), normal(24)),
    "baddbmm": (lambda c, a: c.baddbmm(a, a.mT, beta=0.5, alpha=2), normal(10), WORDS),
    "addmm ignores NaN": (lambda c, a: c.addmm(a, a.T, beta=0), torch.full((24,), math.nan), ROWS),
    "embedding": (nn.Embedding(7, 16), classes(3, 10)),
    "embedding with padding": (nn.Embedding(7, 16, padding_idx=-2), classes(30, ignored=5)),
    "index": (lambda x, i: x[:, i - 8], IMAGES, REPEATED),
    "indices apart": (lambda x, i, j: x[:, i[:, None], :, j], IMAGES, REPEATED, DISTINCT),
    "index_select": (lambda x, i: x.index_select(1, i), IMAGES, REPEATED),
    "gather from a corner": (lambda x, i: x.gather(1, i), ROWS, classes(20, 30)),
    "index_put": (written, ROWS, DISTINCT, normal(1, 1, 16)),
    "index_put accumulates": (lambda x, i: x.index_put((i,), x[:4], True), ROWS, REPEATED),
    "index_copy": (lambda x, i: x.index_copy(1, i, x[:, :3] * 2), IMAGES, DISTINCT),
    "index_add": (lambda x, i: x.index_add(0, i, x[:4], alpha=3), ROWS, REPEATED),
    "index_fill": (lambda x, i: x.index_fill(1, i, x[0, 1]), ROWS, REPEATED),
    "scatter": (lambda x, i: x.scatter(1, i, x[:20, :3].exp()), ROWS, PLACES),
    "scatter_add": (lambda x, i: x.scatter_add(0, i, x[4:, :9]), ROWS, classes(20, 9)),
    "scatter mean": (lambda x, i: x.scatter_reduce(0, i, x, "mean", include_self=False),
                     ROWS, classes(24, 16)),
    "one_hot": (lambda x, i: x * F.one_hot(i, 7), LOGITS, classes(12)),
    "cat": (lambda x, y: torch.cat([x, y, x[:, :3], x[:, :0]], -1), ROWS, normal(0)),
    "stack": (lambda x, y: torch.stack([x, y, x], 1), *PAIR),
    "constant pad": (nn.ConstantPad2d((2, -1, 0, 3), 1.5), IMAGES),
    "reflection pad": (nn.ReflectionPad2d((2, -1, 1, 3)), IMAGES),
    "replication pad": (nn.ReplicationPad1d((2, 4)), WORDS),
    "circular pad": (nn.CircularPad2d((2, -1, 1, 3)), IMAGES),
    "roll, flip and repeat": (lambda x: x.roll((2, -9), (1, 3)).flip(2).repeat(2, 1, 1, 2), IMAGES),
    "triangles": (lambda x: (x.tril(-1), x.triu(2)), IMAGES),
    "pixel shuffle": (nn.PixelShuffle(2), IMAGES),
    "pixel unshuffle": (nn.PixelUnshuffle(2), normal(2, 3, 4, 6)),
    "channel shuffle": (nn.ChannelShuffle(2), IMAGES),
    "global pool": (nn.AdaptiveAvgPool2d(1), LAST),
    "softmax": (nn.Softmax(1), IMAGES),
    "softmax of a scalar": (nn.Softmax(0), normal(())),
    "log softmax": (nn.LogSoftmax(-1), LOGITS),
    "layer norm": (nn.LayerNorm(32), WORDS),
    "layer norm of two axes": (nn.LayerNorm((5, 7), bias=False), IMAGES),
    "rms norm": (nn.RMSNorm(32), WORDS),
    "rms norm's own epsilon": (nn.RMSNorm(32, elementwise_affine=False), WORDS * 1e-3),
    "group norm of rows": (nn.GroupNorm(2, 16), ROWS),
    "group norm": (nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()), IMAGES),
    "group norm, channels last": (nn.GroupNorm(2, 8), LAST),
    "group norm, plain": (nn.GroupNorm(1, 8, affine=False), IMAGES),
    "batch norm of rows": (nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh()), ROWS),
    "batch norm": (nn.BatchNorm2d(8, momentum=0.3), IMAGES),
    "batch norm, channels last": (nn.BatchNorm2d(8), LAST),
    "batch norm, eval": (nn.BatchNorm2d(8).eval(), IMAGES),
    "batch norm, plain": (nn.BatchNorm1d(10, affine=False, track_running_stats=False), WORDS),
    "batch norm, twice": (nn.Sequential(*[nn.BatchNorm3d(4), nn.Tanh()] * 2), HEADS.movedim(2, 1)),
    "batch norm of nothing": (nn.BatchNorm1d(16), ROWS[:0]),
    "instance norm": (nn.InstanceNorm2d(8, affine=True, track_running_stats=True), IMAGES),
    "instance norm, channels last": (nn.InstanceNorm2d(8), LAST),
    "instance norm, eval": (nn.InstanceNorm1d(10, track_running_stats=True).eval(), WORDS),
    "cross entropy": (nn.CrossEntropyLoss(), LOGITS, classes(12, ignored=-100)),
    "cross entropy of one row": (nn.CrossEntropyLoss(), LOGITS[0], classes()),
    "cross entropy, all ignored": (nn.CrossEntropyLoss(), LOGITS, torch.full((12,), -100)),
    "cross entropy, smoothed": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=2, label_smoothing=0.2),
                                LOGITS, classes(12, ignored=2)),
    "cross entropy of pixels": (nn.CrossEntropyLoss(WEIGHTS, reduction="none"),
                                normal(2, 7, 3, 5), classes(2, 3, 5, ignored=-100)),
    "cross entropy of odds": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
                              normal(2, 7, 5), normal(2, 7, 5).softmax(1)),
    "nll": (nn.NLLLoss(WEIGHTS, reduction="sum"), normal(2, 7, 5), classes(2, 5, ignored=-100)),
    "mse": (nn.MSELoss(), *PAIR),
    "l1": (nn.L1Loss(reduction="sum"), PAIR[0], PAIR[0].relu()),
    "smooth l1": (nn.SmoothL1Loss(beta=0.5), *PAIR),
    "huber": (nn.HuberLoss("none", 0.7), *PAIR),
    "bce": (nn.BCELoss(WEIGHTS[:5]), *ODDS),
    "bce with logits": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS[:5]), 20 * PAIR[0], ODDS[1]),
    "kl divergence": (nn.KLDivLoss(reduction="batchmean"), PAIR[0], ODDS[0]),
    "kl divergence of logs": (nn.KLDivLoss(reduction="sum", log_target=True), *PAIR),
    "attention": (attention(is_causal=True, scale=0.3), *HEADS),
    "attention in groups": (attention(enable_gqa=True), HEADS[0], *FEWER),
    "attention with a blind query": (attention(), *HEADS, BLIND),
    "attention with a learned bias": (attention(), *HEADS, normal(4, 8, 8)),
    "attention with broadcasting": (attention(), HEADS[0, :, :1], HEADS[1, :1], HEADS[2]),
    "multihead attention": (nn.MultiheadAttention(32, 4, batch_first=True),
                            WORDS, WORDS + 1, WORDS * 2, IS_PADDING),
    "encoder layer": (encoder(activation="gelu", norm_first=True), WORDS, None, IS_PADDING),
    "decoder layer": (nn.TransformerDecoderLayer(32, 4, 64, 0.0, F.silu), WORDS, WORDS[:2]),
    "dropout, eval": (nn.Sequential(nn.Dropout(), nn.Tanh(), nn.AlphaDropout()).eval(), ROWS),
    "glu": (nn.GLU(), ROWS),
    "prelu": (nn.PReLU(8), IMAGES),
    "convolution": (nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.SiLU()), LAST),
    "convolution, even and same": (nn.Conv2d(8, 4, (2, 4), padding="same", groups=2), IMAGES),
    "convolution of one image": (nn.Conv2d(8, 4, 3, 2, 1, padding_mode="circular"), IMAGES[0]),
    "convolution of nothing": (nn.Conv1d(10, 4, 3), WORDS[:0]),
    "convolution, transposed": (nn.ConvTranspose1d(10, 4, 3, 2, 1, 1), WORDS),
    "pools": (nn.Sequential(nn.MaxPool2d(2), nn.Tanh(), nn.AdaptiveAvgPool2d((1, 2))), IMAGES),
    "upsample": (nn.Sequential(nn.Tanh(), nn.Upsample((7, 9))), IMAGES),
}

# torch runs a part of each of these, which comes first.
MIXED = {
    "embedding by frequency": (["embedding"], nn.Embedding(7, 4, scale_grad_by_freq=True),
                               classes(30)),
    "write through a mask": (["setitem"], written, ROWS, torch.arange(24) % 2 == 0, normal(16)),
}
# fmt: on
