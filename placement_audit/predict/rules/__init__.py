"""The rules. Each only reads a placed step, and yields findings."""
