"""Advice to upgrade for a kernel: which releases have it, and the command that installs one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from placement_audit.report import advice
from placement_audit.report.model import Rank, Suggestion
from placement_audit.support import phrases
from placement_audit.targets import Target, releases
from placement_audit.targets.builtin import metal_targets
from placement_audit.targets.kernels import Attrs
from placement_audit.version import OLDEST_TENSORFLOW

Need = tuple[str, Attrs]
"""An op type that must run on the GPU, and those of its attrs that are known."""


def upgrade(
    needs: Sequence[Need], current: Target | None, installable: Collection[releases.Pair] = releases.SOUND_PAIRS
) -> list[Suggestion]:
    """The upgrade, if an installable release has a kernel for every need and `current` has one for none.

    Without `current`, the user's release is unknown: a kernel that every release has then rules an upgrade out.
    """
    baseline = current or metal_targets()[0]
    if not needs or any(_has(baseline, *need) for need in needs):
        return []
    later = metal_targets(after=current)
    fitting = [target for target in later if all(_has(target, *need) for need in needs)]
    best = next((target for target in reversed(fitting) if (target.plugin, target.tensorflow) in installable), None)
    if best is None or best.plugin is None:
        return []
    stays = fitting == later[later.index(fitting[0]) :]
    named, onward = (fitting[0], " or later") if stays else (best, "")
    same_plugin = current is not None and current.plugin == named.plugin
    release = f"TensorFlow to {named.tensorflow}" if same_plugin else f"tensorflow-metal to {named.plugin}"
    keras = "From TensorFlow 2.16, tf.keras is Keras 3." if releases.order(best.tensorflow) >= (2, 16) else ""
    unknown = "" if current else "This is of no use if you run such a release already."
    title = f"upgrade {release}{onward}, which has these kernels"
    command = releases.pip_install(*releases.requirements(best.plugin, best.tensorflow))
    return [Suggestion(title, command, detail=f"{unknown} {keras}".strip(), id="upgrade")]


def usable_first(suggestions: Sequence[Suggestion], target: Target | None) -> list[Suggestion]:
    """Put `enable_rewrites()` last, and say why, where the target's TensorFlow is too old to run it."""
    if target is None or releases.order(target.tensorflow) >= releases.order(OLDEST_TENSORFLOW):
        return list(suggestions)
    condition = f"with TensorFlow {OLDEST_TENSORFLOW} or later, "
    return [replace(s, title=condition + s.title, rank=Rank.LAST) if s.id == advice.LINE else s for s in suggestions]


def first_release_with(op: str, attrs: Attrs, after: Target | None = None) -> str | None:
    """The name of the first Metal target, or upgrade from `after`, that runs the op. Empty `attrs` mean any dtype."""
    return next((target.name for target in metal_targets(after) if _has(target, op, attrs)), None)


def later_kernel_notes(needs: Iterable[Need], current: Target) -> list[str]:
    """For the needs that a release after `current` meets, a note on each such release."""
    by_release: dict[str, set[str]] = defaultdict(set)
    for op, attrs in needs:
        if first := first_release_with(op, attrs, current):
            by_release[first].add(op)
    return [
        f"{phrases.join_truncated(sorted(ops), 4)} {'has' if len(ops) == 1 else 'have'} the kernel from {release} on"
        for release, ops in by_release.items()
    ]


def kernel_history(op: str, attrs: Attrs) -> str:
    """A note on which releases have this kernel, for when the user's own is unknown."""
    every = metal_targets()
    having = [target for target in every if _has(target, op, attrs)]
    dtype = attrs.get("T") or attrs.get("dtype")
    if not having:
        which = f" for {dtype}" if dtype and first_release_with(op, {}) else ""
        return f"no release of tensorflow-metal has a GPU kernel for {op}{which}"
    kernel = f"{dtype} GPU kernel" if dtype else "GPU kernel"
    if having[-1] is not every[-1]:
        return f"{op} had a {kernel} in earlier releases of tensorflow-metal, but not in the last"
    if having[0] is not every[0]:
        first = having[0]
        return f"{op} first has a {kernel} in tensorflow-metal {first.plugin} with TensorFlow {first.tensorflow}"
    if dtype:
        return f"{op} has a {kernel} from the first release of tensorflow-metal on: check its other attrs"
    return f"{op} has GPU kernels in every release, but not for every dtype: check this one's"


def _has(target: Target, op: str, attrs: Attrs) -> bool:
    return target.kernels.find(op, "GPU", attrs) is not None
