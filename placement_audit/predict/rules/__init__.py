"""A rule is a function here named `check_...`, which only reads a placed step, and yields findings.

One named `unchecked` yields a sentence on each thing that its module could not judge.
"""
