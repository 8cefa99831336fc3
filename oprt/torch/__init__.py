"""PyTorch modules, and the bridge by which any op or jitted function takes part in torch.

`work` holds what torch needs to know of a program. `autograd` hands that to eager torch as an
autograd function, and `custom_op` to torch.compile, which `dynamo` leads there.
"""

from oprt.torch.modules import (
    Activation,
    Celu,
    Clip,
    Elu,
    FastGelu,
    FusedLinear,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Mish,
    PSmish,
    Relu,
    Selu,
    Sigmoid,
    Softplus,
    Softsign,
    Swish,
    Tanh,
)

__all__ = [
    "Activation",
    "Celu",
    "Clip",
    "Elu",
    "FastGelu",
    "FusedLinear",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mish",
    "PSmish",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Swish",
    "Tanh",
]
