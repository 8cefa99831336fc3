"""Trains LeNet on scikit-learn's digits, as a Caffe2 net, on the GPU if there is one.

It needs the package scikit-learn.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import oprt

EPOCHS, BATCH = 15, 64
SHAPES = {"conv1": (20, 1, 3, 3), "conv2": (50, 20, 3, 3), "fc3": (200, 200), "fc4": (10, 200)}


def lenet(*, is_test: int) -> oprt.Net:
    net = oprt.Net()
    net.add("Conv", ["data", "conv1_w", "conv1_b"], "conv1", kernel=3, pad=1)
    net.add("MaxPool", "conv1", "pool1", kernel=2, stride=2)
    net.add("Conv", ["pool1", "conv2_w", "conv2_b"], "conv2", kernel=3, pad=1)
    net.add("MaxPool", "conv2", "pool2", kernel=2, stride=2)
    net.add("FC", ["pool2", "fc3_w", "fc3_b"], "fc3").add("Relu", "fc3", "relu3")
    net.add("Dropout", "relu3", "kept3", ratio=0.3, is_test=is_test)
    net.add("FC", ["kept3", "fc4_w", "fc4_b"], "logits")
    return net.add("SoftmaxWithLoss", ["logits", "label"], ["softmax", "loss"])


rng, params = np.random.default_rng(0), {}
for name, shape in SHAPES.items():
    bound = np.sqrt(3 / np.prod(shape[1:]))  # Caffe2's XavierFill.
    params[f"{name}_w"] = oprt.asarray(rng.uniform(-bound, bound, shape), "float32")
    params[f"{name}_b"] = oprt.zeros(shape[0])

train, test = lenet(is_test=0), lenet(is_test=1)
gradients = train.add_gradient_ops("loss")
for name in params:
    train.add("WeightedSum", [name, "one", gradients[name], "rate"], name)

pixels, digits = load_digits(return_X_y=True)
images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
split = train_test_split(images, digits, test_size=0.25, random_state=0)
train_x, test_x, train_y, test_y = split

for epoch in range(1, EPOCHS + 1):
    order, rate = rng.permutation(len(train_x)), -0.3 * (1 - epoch / (EPOCHS + 1))
    for rows in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
        batch = {"data": oprt.asarray(train_x[rows]), "label": oprt.asarray(train_y[rows])}
        params = train.run(params | batch | {"one": 1.0, "rate": rate}, [*params, "loss"])
        loss = params.pop("loss")
    if epoch % 5 == 0:
        print(f"epoch {epoch}: loss {float(loss):.4f}")

held_out = {"data": oprt.asarray(test_x), "label": oprt.asarray(test_y)}
softmax = test.run(params | held_out)["softmax"]
accuracy = np.mean(softmax.numpy().argmax(1) == test_y)
print(f"held-out accuracy on {softmax.device}: {accuracy:.1%}")
