"""The IR, the two kinds of op, their registry, and tracing."""
