"""Check that TensorFlow, the plugin, Keras, Python and the machine go together. Nothing here imports TensorFlow."""

from __future__ import annotations

import os

from placement_audit.errors import AuditError
from placement_audit.report.model import Report
from placement_audit.troubleshoot.environment import installed, setup_report
from placement_audit.troubleshoot.sources import Source

__all__ = ["doctor"]


def doctor(text: str | os.PathLike[str] | None = None) -> Report:
    """Say whether an installation works, and give the command that fixes it if not.

    Args:
        text: A project file (pyproject.toml, setup.py, Pipfile, environment.yml, requirements or a lock file), or
            the output of `pip freeze`, `pip list` or `conda list`: its text, or its path (a `str` is never taken for
            a file's name). Left out, this Python is examined: by its packages' metadata, and by importing TensorFlow
            in a child process.

    Raises:
        AuditError: The file is missing, empty, unreadable, too large or not text.
    """
    if text is None:
        return setup_report.examine_running(installed.running())
    if isinstance(text, str | os.PathLike):
        return setup_report.examine_listing(Source(text))
    raise AuditError(f"doctor() takes text, a Path or nothing, not {type(text).__name__}.")
