"""PyTorch modules, and the bridge by which any op or jitted function takes part in torch.

`bound_program` holds what torch needs to know of a call. `autograd` hands that to eager torch as
an autograd function, and `custom_op` to torch.compile, which `dynamo` leads there.
"""

from oprt.torch.modules import *  # noqa: F403
from oprt.torch.modules import __all__ as __all__  # type: ignore[attr-defined]
