"""The modules that a release's pickles name, under those names."""

import sys
import types

from oprt.api import arrays, explain, grad, jit, memory, net, options, profile, run_op, vmap

_MOVED = {
    "oprt.runtime.context": [options],
    "oprt.runtime.creation": [arrays],
    "oprt.runtime.eager": [run_op],
    "oprt.runtime.explain": [explain],
    "oprt.runtime.jit": [jit],
    "oprt.runtime.memory": [memory],
    "oprt.runtime.net": [net],
    "oprt.runtime.profiling": [profile],
    "oprt.runtime.transforms": [grad, vmap],
}

for _name, _homes in _MOVED.items():
    sys.modules[_name] = types.ModuleType(_name)
    for _home in _homes:
        vars(sys.modules[_name]).update({k: v for k, v in vars(_home).items() if k[:2] != "__"})
