"""Graph-to-graph transforms. They walk graphs, and leave all maths to the ops' own rules."""
