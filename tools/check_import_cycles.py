"""Fail if files of oprt import each other in a circle. Imports inside functions count too."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("oprt", exclude_type_checking_imports=True, cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"An import cycle: {' -> '.join(reversed(error.args[1]))}")
