"""torch's activations, on oprt's whole ops."""

from __future__ import annotations

from oprt import ops
from oprt.torch.aten.pointwise import elementwise

elementwise("gelu")(ops.gelu)
elementwise("silu")(ops.swish)
elementwise("relu")(ops.relu)
elementwise("mish")(ops.mish)
elementwise("sigmoid")(ops.sigmoid)
