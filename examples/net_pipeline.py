"""A Caffe2-style net that fits a curve: named blobs, gradient ops and the update."""

import numpy as np

import oprt

rng = np.random.default_rng(0)
x = np.linspace(-3, 3, 256, dtype=np.float32)[:, None]
shapes = {"w1": (32, 1), "b1": (32,), "w2": (1, 32), "b2": (1,)}
blobs = {name: oprt.asarray(rng.normal(0, 0.5, shape), "float32") for name, shape in shapes.items()}
blobs |= {"x": oprt.asarray(x), "target": oprt.asarray(np.sin(x)), "rate": 0.02}

net = oprt.Net()
net.add("FC", ["x", "w1", "b1"], "h").add("PSmish", "h", "h", beta=0.7)
net.add("FC", ["h", "w2", "b2"], "y")
net.add("Sub", ["y", "target"], "error").add("Mul", ["error", "error"], "squared")
net.add("ReduceMean", "squared", "loss")
gradients = net.add_gradient_ops("loss")
for name in shapes:
    net.add("Mul", [gradients[name], "rate"], "step").add("Sub", [name, "step"], name)

outputs = ["loss", *shapes]
print(net, oprt.explain(net, blobs, outputs), sep="\n\n")
for step in range(2001):
    blobs |= net.run(blobs, outputs)
    loss = blobs.pop("loss")
    if step % 500 == 0:
        print(f"step {step:4}: loss {float(loss):.4f}")
