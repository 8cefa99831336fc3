"""From a graph and the layouts of its inputs to a list of kernel launches.

`lowering` opens and simplifies, `placement` lays values out, `products` and `fusion` form regions,
`offers` finds each a backend, `buffers` shares memory between them, and `plan` puts it together.
"""
