"""Read TensorFlow's errors and logs, and its installers'. Nothing here imports TensorFlow."""

from __future__ import annotations

import dataclasses
import os
import traceback

from placement_audit.errors import AuditError
from placement_audit.report.model import Report
from placement_audit.troubleshoot.sources import Source

__all__ = ["diagnose"]


def diagnose(source: str | os.PathLike[str] | BaseException) -> Report:
    """Explain an error or a log of TensorFlow's, which need not be installed.

    Args:
        source: The text itself (a `str` is never taken for a file's name), the path of a log or of a saved
            notebook, or a caught exception.

    Returns:
        A report like an audit's. Text that shows neither a fault nor where ops ran is `unknown`.

    Raises:
        AuditError: The file is missing, empty, unreadable or not text.
    """
    if isinstance(source, str | os.PathLike):
        return report_on(Source(source))
    if isinstance(source, BaseException):
        return report_on(Source("".join(traceback.format_exception(source)), type(source).__name__))
    raise AuditError(f"diagnose() takes text, a Path or an exception, not {type(source).__name__}.")


def report_on(source: Source) -> Report:
    from placement_audit.troubleshoot.logs.reader import LogReader  # `doctor` starts faster without it

    reader = LogReader()
    for piece in source.pieces():
        reader.feed(piece)
    return dataclasses.replace(reader.report(gaps=source.gaps), subject=source.name)
