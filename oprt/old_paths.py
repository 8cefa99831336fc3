"""What the pickles of 0.1.0 name, and has since moved or gone."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oprt import pickling
from oprt.api.arrays import asarray
from oprt.arrays import tensor
from oprt.graph import registry

# cloudpickle also imports each submodule whose name a function happens to use, such as `shapes`.
_MOVED = {
    "oprt.backends.nest": ["oprt.backends.loop_nest"],
    "oprt.ops.normalization": ["oprt.ops.norms"],
    "oprt.ops.pieces": ["oprt.ops.indexing"],
    "oprt.ops.products": ["oprt.ops.matmul"],
    "oprt.ops.shapes": ["oprt.ops.views"],
    "oprt.runtime.context": ["oprt.api.options"],
    "oprt.runtime.creation": ["oprt.api.arrays"],
    "oprt.runtime.eager": ["oprt.api.run_op"],
    "oprt.runtime.explain": ["oprt.api.explain"],
    "oprt.runtime.jit": ["oprt.api.jit"],
    "oprt.runtime.memory": ["oprt.api.memory"],
    "oprt.runtime.net": ["oprt.api.net"],
    "oprt.runtime.profiling": ["oprt.api.profile"],
    "oprt.runtime.transforms": ["oprt.api.grad", "oprt.api.vmap"],
}


class _Importer:
    """Makes an old module from its successors, if it is ever imported."""

    def find_spec(self: Any, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for successor in map(importlib.import_module, _MOVED[module.__name__]):
            vars(module).update(vars(successor) | vars(module))


sys.meta_path.append(_Importer())
vars(tensor)["from_numpy_on"] = lambda array, device: asarray(array, device=device)
vars(registry)["get_builtin"] = registry._builtin
vars(pickling)["_imported"] = lambda module, name: getattr(importlib.import_module(module), name)
