"""Execute a suggestion's snippet as a user would, without touching the user's model or process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from placement_audit.compat import model_editing
from placement_audit.compat.types import Model
from placement_audit.op_rewrites import gate, running
from placement_audit.op_rewrites.selection import Change, Selection
from placement_audit.rewrites import snippets
from placement_audit.rewrites.editor import ModelEditor, Transform, finished_editors
from placement_audit.rewrites.rewrite import Rewrite
from placement_audit.targets import Target


class Pasted(NamedTuple):
    model: Any
    origins: list[tuple[int | None, Transform]]  # see `ModelEditor.origins`
    enables_rewrites: bool


@contextlib.contextmanager
def pasted(rewrite: Rewrite, model: Model) -> Iterator[Pasted]:
    """What `model` stands for after the snippet. Rewrites that the snippet enables last as long as the block."""
    in_place = None if snippets.rebinds_model(rewrite.snippet) else ModelEditor(model)
    names, before = {"model": in_place.model if in_place else model}, gate.enabled()
    with finished_editors() as editors:
        exec(rewrite.snippet, names)
    handle = None if gate.enabled() is before else gate.enabled()
    with handle or contextlib.nullcontext():
        editor = in_place or next(each for each in editors if each.model is names["model"])
        if rewrite.sets_jit_compile:
            model_editing.mark_jit_as_explicit(editor.model)
        yield Pasted(editor.model, editor.origins(), handle is not None)


class _AsIfOnTheGpu(running.Runner):
    """Rewrites what this thread calls, although it runs on the CPU."""

    thread: int

    def choose(self, name: bytes, on_cpu: bool, arguments: Sequence[Any]) -> bytes:
        return super().choose(name, False, ()) if threading.get_ident() == self.thread else name


@contextlib.contextmanager
def rewriting_on_cpu(target: Target) -> Iterator[set[str]]:
    """Run the functions that the target would run. Yields the names of the rewrites that get applied."""
    applied: set[str] = set()

    def record(changes: Sequence[Change], told: object) -> None:
        applied.update(change.rewrite for change in changes if change.reason is None)

    runner = _AsIfOnTheGpu(lambda: target, Selection(), record)
    runner.thread = threading.get_ident()
    with running.redirecting(runner):
        yield applied
