"""From a graph and the layouts of its inputs to kernel launches. `pipeline` lists the passes."""
