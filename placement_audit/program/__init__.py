"""Run a user's program in a child process: for real under `run`, or guarded and untrained under `check` and `compare`.

In the parent, `api` starts `child` through `supervisor`, and makes a result of the events that `jobs` defines. In the
child, `attachment` puts the `guards` and the hooks of `steps` in place, and `source` runs the program.
"""
