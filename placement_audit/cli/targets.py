"""The commands about machines: `ops`, `targets` and `snapshot`."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import click

from placement_audit.cli.output import Output, write
from placement_audit.errors import AuditError
from placement_audit.support import files, phrases
from placement_audit.support.iterables import unique
from placement_audit.targets import KernelTable, Target, builtin, op_lookup, releases, resolve, snapshots
from placement_audit.targets.op_lookup import Signature
from placement_audit.transforms import registry, selection

# What to print as text, and the same for `--format json`.
_Answer = tuple[list[str], dict[str, Any]]


@click.command()
@click.argument("names", metavar="[OP]...", nargs=-1)
@click.option("--target", metavar="TARGET", help="Look at this target alone.")
@click.option("--diff", nargs=2, metavar="OLD NEW", help="Show how the GPU's ops differ between two targets.")
@click.option("--format", "format_name", type=click.Choice(["text", "json"]), default="text", show_default=True)
def ops_command(names: tuple[str, ...], target: str | None, diff: tuple[str, str] | None, format_name: str) -> None:
    """Look up the ops and dtypes that a target's GPU supports.

    With OP, shows it in every release of tensorflow-metal and on CUDA. Without, lists every op of one target.
    Either way, says which ops `enable_rewrites()` has a rewrite for.

    \b
      placement-audit ops Einsum
      placement-audit ops --target metal-1.1.0
      placement-audit ops --diff metal-1.0.1 metal
    """
    if diff and target is not None:
        raise click.UsageError("--diff names both of its targets; leave out --target.")
    if diff:
        lines, data = _difference(resolve(diff[0]), resolve(diff[1]), names)
    elif names and target is None:
        lines, data = _by_release(names)
    else:
        lines, data = _on_target(resolve("metal" if target is None else target), names)
    document = {"format": "placement-audit-ops", "version": 1, **data}
    write(json.dumps(document, indent=1) if format_name == "json" else "\n".join(lines), Output(format_name))


def _by_release(names: Sequence[str]) -> _Answer:
    macs, cuda, plugin = builtin.metal_targets()[::-1], resolve("cuda"), releases.PLUGINS[-1].version
    lines, data = [], {}
    for op in _known_ops(names, [*macs, cuda]):
        found = {target.name: op_lookup.signatures(target.kernels, op) for target in (*macs, cuda)}
        rows = {_span(list(alike)): shared for shared, alike in groupby((mac.name for mac in macs), found.__getitem__)}
        rows[cuda.name] = found[cuda.name]
        rows[f"the Mac's CPU (tf{macs[0].tensorflow})"] = op_lookup.signatures(macs[0].kernels, op, "CPU")
        lines += [op, *_columns(rows)]
        if macos := builtin.macos_needed(plugin).get(op):
            lines.append(f"  tensorflow-metal {plugin} registers these kernels only on macOS {macos} or later.")
        lines += [*_rewrite_notes(op), ""]
        data[op] = {name: _dicts(signatures) for name, signatures in found.items()}
    return lines[:-1], {"ops": data, **_rewrites(data)}


def _on_target(target: Target, names: Sequence[str]) -> _Answer:
    if names:
        # An op that a later release brings is no typo: this target has no kernel for it.
        ops = _known_ops(names, [target, resolve("metal"), resolve("cuda")])
        found = {op: op_lookup.signatures(target.kernels, op) for op in ops}
        lines = [f"On the GPU of {target.name}:", *_columns(found)]
        notes = [note for op in ops for note in _rewrite_notes(op, target)]
    else:
        found = op_lookup.supported(target.kernels)
        lines = [f"{len(found)} ops have a GPU kernel in {target.name}:", *_columns(found)]
        ops = selection.fixable(sorted(registry.by_op().keys() - found.keys()), target)
        summary = f"enable_rewrites() has a rewrite for {len(ops)} ops that have none: {', '.join(ops)}"
        notes = textwrap.wrap(summary, 100, subsequent_indent="  ")
    if not target.has_gpu:
        lines.append("This target has no visible GPU, so none of these kernels is in use.")
    data = {"ops": {op: {target.name: _dicts(signatures)} for op, signatures in found.items()}}
    return (lines + notes, data | _rewrites(ops, target)) if target.plugin else (lines, data)


def _rewrite_notes(op: str, target: Target | None = None) -> Iterator[str]:
    for record in selection.rewrites_touching(op, target):
        yield f"  enable_rewrites() has a rewrite for {op}: {record.title}."


def _rewrites(ops: Iterable[str], target: Target | None = None) -> dict[str, Any]:
    """For JSON. The key is left out where no op has a rewrite."""
    found = {op: selection.rewrites_touching(op, target) for op in ops}
    data = {op: [{"name": r.name, "title": r.title} for r in records] for op, records in found.items() if records}
    return {"rewrites": data} if data else {}


def _difference(old: Target, new: Target, names: Sequence[str]) -> _Answer:
    ops = _known_ops(names, [old, new]) if names else None
    changes = op_lookup.changes(old.kernels, new.kernels, ops)
    count = {0: "no op differs", 1: "1 op differs"}.get(len(changes), f"{len(changes)} ops differ")
    lines = [f"From {old.name} to {new.name}, {count} on the GPU."]
    for op, removed, added in changes:
        lines += [*(f"- {op}  {signature}" for signature in removed), *(f"+ {op}  {signature}" for signature in added)]
    data = {op: {"removed": _dicts(removed), "added": _dicts(added)} for op, removed, added in changes}
    return lines, {"old": old.name, "new": new.name, "changes": data}


def _known_ops(names: Sequence[str], targets: Sequence[Target]) -> Sequence[str]:
    return unique(
        name if any(target.kernels.knows(name) for target in targets) else _meant(name, targets) for name in names
    )


def _meant(name: str, targets: Sequence[Target]) -> str:
    """`einsum` and `tf.raw_ops.Einsum` mean `Einsum`, and `top_k_v2` means `TopKV2`."""
    every = {op for target in targets for op in target.kernels.ops()}
    by_spelling = {_plain(op): op for op in sorted(every, reverse=True)}  # `Send` wins over `_Send`
    if (word := _plain(name)) in by_spelling:
        return by_spelling[word]
    containing = sorted((spelling for spelling in by_spelling if len(word) > 2 and word in spelling), key=len)
    near = unique(containing[:5] + difflib.get_close_matches(word, by_spelling, n=3, cutoff=0.7))[:6]
    listed = ", ".join(by_spelling[spelling] for spelling in near)
    hint = f"did you mean {listed}?" if near else "`placement-audit ops` lists those of the GPU."
    raise AuditError(f"No kernel is registered for an op called {name[:80]!r}; {hint}")


def _plain(name: str) -> str:
    return name.rpartition(".")[2].replace("_", "").strip().lower()


def _span(newest_first: list[str]) -> str:
    newest, *older = newest_first
    return f"{older[-1]} to {newest.removeprefix('metal-')}" if older else newest


def _columns(rows: dict[str, list[Signature]]) -> Iterator[str]:
    width = max(map(len, rows), default=0)
    for label, signatures in rows.items():
        for i, signature in enumerate(signatures or ["no kernel"]):
            yield f"  {'' if i else label:{width}}  {signature}"


def _dicts(signatures: list[Signature]) -> list[dict[str, object]]:
    return [{"attrs": dict(each.attrs), "host_memory": each.host_memory} for each in signatures]


_OTHERS = """
Add +tf2.18 to a name to choose its TensorFlow. Otherwise it is the one installed here, if the
target goes with it, or else the newest that does. Here, metal is {metal} and cuda is {cuda}.

live       this machine's devices and kernels
FILE.json  another machine's, saved there by `placement-audit snapshot` or `selftest -o`"""


@click.command()
@click.argument("target", required=False)
@click.option("--format", "format_name", type=click.Choice(["text", "json"]), default="text", show_default=True)
def targets_command(target: str | None, format_name: str) -> None:
    """List the targets, or describe TARGET: a name, or a snapshot's path."""
    lines, data = _listing() if target is None else _description(resolve(target))
    document = {"format": "placement-audit-targets", "version": 1, **data}
    write(json.dumps(document, indent=1) if format_name == "json" else "\n".join(lines), Output(format_name))


def _listing() -> _Answer:
    table = [("Target", "TensorFlow", "Python", "macOS from", "Ops in the plugin")]
    entries: list[dict[str, Any]] = []
    for version, tensorflows, pythons, macos in reversed(releases.PLUGINS):
        name, ops = f"metal-{version}", len(KernelTable(builtin.lines("plugin", version)).ops())
        table.append((name, _range(tensorflows), _range(pythons), macos, str(ops)))
        entries.append({"name": name, "tensorflow": tensorflows, "python": pythons, "macos": macos, "plugin_ops": ops})
    table.append(("cuda", _range(releases.CUDA_TENSORFLOWS), "", "", ""))
    entries.append({"name": "cuda", "tensorflow": releases.CUDA_TENSORFLOWS})
    defaults = {name: resolve(name).name for name in ("metal", "cuda")}
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return [*lines, _OTHERS.format(**defaults)], {"targets": entries, "defaults": defaults}


def _description(target: Target) -> _Answer:
    omitted = ("kernels", "measurements", "_fingerprint")
    facts = {name: fact for name, fact in vars(target).items() if name not in omitted}
    lines = [f"{name:22}{_spell(value)}" for name, value in facts.items() if name != "caveats"]
    lines += [f"{'caveat':22}{caveat}" for caveat in target.caveats]
    if measured := target.measurements:
        present = [result.name for result in measured.defects if result.outcome == "present"]
        lines.append(f"{'measured on':22}{measured.machine.chip}")
        if measured.defects:
            lines.append(f"{'defects present':22}{', '.join(present) or 'none'}")
        facts["measurements"] = dataclasses.asdict(measured)
    return list(map(phrases.printable, lines)), {"target": facts}


def _spell(value: str | bool | None) -> str:
    return value if isinstance(value, str) else {True: "yes", False: "no", None: "none"}[value]


def _range(versions: tuple[str, ...]) -> str:
    return versions[0] if len(versions) == 1 else f"{versions[0]} to {versions[-1]}"


@click.command()
@click.argument("file", default="placement-snapshot.json")
def snapshot_command(file: str) -> None:
    """Save this machine's devices and kernels to FILE, for use as --target on any other.

    FILE is placement-snapshot.json by default, and - is standard output.
    """
    path = None if file == "-" else files.writable_path(file)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    target = resolve("live")
    write(snapshots.dumps(target), Output("json", path))
    if path:
        click.echo(f"Saved {target.name} to {file}. Use it with --target {file}.", err=True)
    if not target.has_gpu:
        click.echo("No GPU is visible here, so an audit against this snapshot can judge no fallback.", err=True)
