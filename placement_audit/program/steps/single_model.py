"""Do a job that needs one model: `--fix`, `compare`, or the audit of a subject that the user has named."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, NoReturn, TextIO

from placement_audit.api import audit
from placement_audit.errors import AuditError
from placement_audit.op_rewrites.gate import enable_rewrites
from placement_audit.program.events import Fault, FixedModel, ModelFound, Refused, Result
from placement_audit.program.jobs import FIXED_MODEL, Check, Compare, Fix
from placement_audit.program.steps.auditor import StepAuditor
from placement_audit.tracing.emulation.platform import as_this_machine


class SingleModel:
    def __init__(self, auditor: StepAuditor, terminal: TextIO) -> None:
        self._auditor = auditor
        self._terminal = terminal

    def take(self, subject: object, inputs: tuple[Any, ...], batch_size: int | None) -> NoReturn:
        """Send the job's result to the parent, and end the program."""
        session = self._auditor.session
        session.is_timed = False
        session.before_end.clear()
        session.channel.send(ModelFound())
        session.begin_step()
        try:
            with self._auditor.tracing(f'"{getattr(subject, "name", None) or session.job.program.name}"'):
                session.channel.send(Result(self._result(subject, inputs, session.job.batch_size or batch_size)))
        except AuditError as error:
            session.channel.send(Refused(str(error)))
        except Exception:  # it must not reach the program, which might swallow it and go on
            session.channel.send(Fault(traceback.format_exc()))
        session.end()

    def _result(self, subject: Any, inputs: tuple[Any, ...], batch_size: int | None) -> object:
        job, target = self._auditor.session.job, self._auditor.target
        if isinstance(job, Compare):
            from placement_audit.runtime.compare.api import compare

            with as_this_machine(), contextlib.redirect_stderr(self._terminal):
                return compare(subject, *inputs, batch_sizes=job.batch_sizes, rewrite=job.rewrite)
        if isinstance(job, Fix):
            from placement_audit.fixed_file import loads_uncompiled, save_fixed
            from placement_audit.fixer import fix

            with (
                contextlib.redirect_stderr(self._terminal),
                enable_rewrites(target) if job.rewrite else contextlib.nullcontext(),
            ):
                options: dict[str, Any] = {"allow_changes": job.allow_changes, "batch_size": batch_size}
                fixed = fix(subject, *inputs, target=target, step=job.step, **options)
                save_fixed(fixed, self._auditor.session.scratch / FIXED_MODEL)
            return FixedModel(str(fixed), fixed.report, loads_uncompiled(fixed.model))
        assert isinstance(job, Check)
        flags = {"observe": job.observe, "verify": job.verify, "rewrite": job.rewrite}
        return audit(subject, *inputs, batch_size=batch_size, target=target, step=job.step, **flags)  # type: ignore[arg-type]
