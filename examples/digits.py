"""Trains a classifier with PSmish on scikit-learn's digits, on the GPU if there is one.

It needs the package scikit-learn.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import oprt
from oprt import nn, ops

EPOCHS, BATCH = 30, 64

pixels, digits = load_digits(return_X_y=True)
split = train_test_split((pixels / 16).astype(np.float32), digits, test_size=0.25, random_state=0)
train_x, test_x, train_y, test_y = map(oprt.asarray, split)

rng = np.random.default_rng(0)
model = nn.Sequential(
    nn.FusedLinear(64, 128, rng=rng),
    nn.LayerNorm(128),
    nn.PSmish(beta=oprt.asarray(np.ones(128, np.float32))),  # An array, so it is learned too.
    nn.FusedLinear(128, 10, rng=rng),
)


def loss_of(model, x, y):
    return ops.softmax_cross_entropy(model(x), y).mean()


@oprt.jit
def step(model, velocity, x, y, rows, rate):
    loss, gradient = oprt.value_and_grad(loss_of)(model, x[rows], y[rows])
    velocity = velocity.map(lambda v, g: 0.9 * v + g, gradient)
    return model.map(lambda w, v: w - rate * v, velocity), velocity, loss


@oprt.jit
def accuracy(model, x, y):
    return (ops.argmax(model(x), -1) == y).mean()


velocity = model.map(lambda w: w * 0)
for epoch in range(1, EPOCHS + 1):
    order = oprt.asarray(rng.permutation(len(train_x)))
    rate = 0.05 * (1 - epoch / (EPOCHS + 1))  # A new float compiles nothing.
    for start in range(0, len(order) - BATCH + 1, BATCH):
        model, velocity, loss = step(
            model, velocity, train_x, train_y, order[start : start + BATCH], rate
        )
    if epoch % 10 == 0:
        print(f"epoch {epoch}: loss {float(loss):.4f}")
print(f"held-out accuracy on {test_x.device}: {float(accuracy(model, test_x, test_y)):.1%}")
