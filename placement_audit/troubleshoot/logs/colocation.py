"""The findings for colocation groups: which member has no kernel, or whether there is a GPU at all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from placement_audit.codes import Cause
from placement_audit.graph.trace import Role
from placement_audit.report import advice
from placement_audit.report.model import Edge, Finding, PlacedOp
from placement_audit.support import phrases
from placement_audit.troubleshoot.logs import device_errors, guess_roles, messages
from placement_audit.troubleshoot.logs.colocation_table import ColocationGroup
from placement_audit.troubleshoot.logs.platform import LogFindings, Platform, no_gpu

_ON_EVERY_GPU = {"Const", "NoOp", "_Arg"}
_ARITHMETIC = {"Add", "AddV2", "Sub", "Mul", "MatMul", "RandomUniform"}
_VARIABLES = {"_Arg", "VarHandleOp", "Variable", "VariableV2"}
_LAST_NODE_ALONE = "each row of the table describes only the last node of its type: look for one of another dtype"
_BLAMED_ROLES: dict[str, Role] = {"cpu-fallback": "fallback", "host-work": "host-work"}


def conflict_findings(groups: Sequence[ColocationGroup], platform: Platform) -> LogFindings:
    result = LogFindings()
    named: set[str] = set()
    groups = _fullest(groups)
    # One group can show that there is no GPU; the others in that log then lack it for the same reason.
    sees_gpu = any(len(group.culprits) < len(group.supported) for group in groups)
    shared_evidence = None if sees_gpu else next(filter(None, map(_no_gpu_evidence, groups)), None)
    only_warns = any(group.is_warning for group in groups) and not any(group.headline_node for group in groups)
    for number, group in enumerate(groups):
        if evidence := _no_gpu_evidence(group) or shared_evidence:
            finding = no_gpu(evidence, group.device_type)
        else:
            finding = _finding(group, platform, is_warning=group.is_warning or only_warns)
        result.findings.append(finding)
        if finding.code == "colocation-conflict":
            result.unchecked += _missing_parts(group)
        _add_graph(result, group, number, finding, named)
    return result


def _fullest(groups: Sequence[ColocationGroup]) -> list[ColocationGroup]:
    """Drop the copies of a message that say less: a title, a quotation, a repeat that was cut short."""
    kept: list[ColocationGroup] = []
    by_node: dict[str, ColocationGroup] = {}
    seen = set()
    for group in sorted(groups, key=lambda g: (-len(g.supported), -len(g.members), g.device == "GPU")):
        fuller = by_node.get(group.headline_node) if group.headline_node else next(iter(kept), None)
        is_part = fuller is not None and _is_part(group, fuller)
        is_fragment = not group.supported and not (
            group.headline_node and group.message.find(r"\[\[|devices(?:are)?\[")
        )
        identity = (group.headline_node, group.members, frozenset(group.supported.items()))
        if identity in seen or (kept and is_fragment) or is_part:
            continue
        seen.add(identity)
        by_node.setdefault(group.headline_node, group)
        kept.append(group)
    return sorted(kept, key=lambda group: group.message.start)


def _is_part(group: ColocationGroup, fuller: ColocationGroup) -> bool:
    rows_agree = all(set(devices) <= set(fuller.supported.get(op, ())) for op, devices in group.supported.items())
    return rows_agree and {member.name for member in group.members} <= {member.name for member in fuller.members}


def _finding(group: ColocationGroup, platform: Platform, *, is_warning: bool) -> Finding:
    message = group.message
    if _device_is_absent(group):
        return device_errors.absent_device(group.device, message)
    if is_warning:
        return _moved(group, platform)
    if op := _lone_op(group):
        return device_errors.missing(op, group.device_type, message, platform, group.headline_node, requested=True)
    return _conflict(group, platform)


def _no_gpu_evidence(group: ColocationGroup) -> str | None:
    wanted, message = group.device_type, group.message
    if not messages.is_accelerator(wanted):
        return None
    if message.lacks(wanted):
        return f"{group.device} was asked for, and the devices are {', '.join(message.available)}"
    if message.available:
        return None
    if message.find("wasexplicitlyassignedto|nodevicesmatchingthatspecification") and group.device[-2:] in (":0", "PU"):
        return f"{group.device} was asked for, and does not exist"
    if len(group.culprits) < len(group.supported) or group.is_pinned:
        return None
    basic, arithmetic = (sorted(ops & group.supported.keys()) for ops in (_ON_EVERY_GPU, _ARITHMETIC))
    # TensorFlow blames a kernel only once it has found the device, and a Const of strings has none on any GPU.
    if (basic and arithmetic) or ((basic or arithmetic) and not message.find("nosupportedkernelfor")):
        return f"no op in the group lists the {wanted}, not even {(basic + arithmetic)[0]}, which every one runs"
    return None


def _device_is_absent(group: ColocationGroup) -> bool:
    """Whether the group asks for, say, a second GPU."""
    if ":" in group.device and (available := group.message.available):
        return group.device not in available
    common = group.message.find(r"supported_?device_?types_?=\[([\w,]{1,200})\]").split(",")
    return group.device_type in common or bool(group.message.find("wasexplicitlyassignedto|nodevicesmatchingthat"))


def _lone_op(group: ColocationGroup) -> str | None:
    """The op, where it was sent to the device by itself and is tied to nothing."""
    if not group.message.find("nosupportedkernelfor"):
        return None
    if group.supported or "ColocationDebugInfo" in group.message.text:
        return next(iter(group.supported)) if len(group.supported) == 1 and group.table_is_whole else None
    # Before 1.14 a group of one has no table.
    is_complete = group.message.find(r"Registeredkernels|\[\[")
    return group.headline_op or (messages.op_of(group.headline_node) if is_complete else None)


def _culprits(group: ColocationGroup) -> tuple[str, ...]:
    # The table describes only the last node of each type; a list of the first node's kernels may show more.
    devices = {device for device, _ in group.message.kernels}
    lacks_kernel = "CPU" in devices and not devices & {group.device_type, "DEFAULT"} and "[[" in group.message.text
    return group.culprits or ((group.headline_op,) if group.headline_op and lacks_kernel else ())


def _conflict(group: ColocationGroup, platform: Platform) -> Finding:
    culprits = _culprits(group)
    culprit_nodes = [member.name for member in group.nodes if member.op in culprits]
    variables = [member.name for member in group.members if member.op in _VARIABLES]
    named, notes = group.headline_node, []
    if culprits:
        have = "has" if len(culprits) == 1 else "have"
        listed = " and ".join(filter(None, (", ".join(culprits[:-1]), culprits[-1])))
        headline = f"{listed} {have} no {group.device_type} kernel, but must run on {group.device}"
        notes.append(f"TensorFlow keeps a colocation group on one device, and this one is tied to {group.device}")
        named_op = next((member.op for member in group.members if member.name == named), messages.op_of(named))
        if named and named_op not in culprits:
            notes.append(f"the error names {named}, which is only the group's first op")
    else:
        headline = f"An op that must run on {group.device} has no kernel there, and the text does not show which"
        if group.table_is_whole:
            notes.append(_LAST_NODE_ALONE)
        if named:
            notes.append(f"the error names {named}; the op that it names is seldom the one at fault")
    if group.is_pinned:
        notes.append("soft placement cannot help: it never moves a variable that already exists")
    dtypes = group.message.dtypes if culprits == (group.headline_op,) else {}
    history, supplied = platform.kernel_advice(culprits if group.device_type == "GPU" else (), dtypes)
    member_names = [group.headline_node, *(member.name for member in group.members)]
    own_advice = advice.for_conflict(culprits, group.supported, " ".join(member_names), group.is_pinned)
    forward = (name for name in member_names if not messages.is_gradient(name))
    ends = (*variables[:1], *culprit_nodes[:1])
    return Finding(
        "colocation-conflict",
        headline,
        op_types=culprits,
        ops=tuple(culprit_nodes),
        layers=messages.layers_of(forward)[:1],
        source=group.message.source,
        notes=(*notes, *history),
        suggestions=(*own_advice, *supplied, advice.HIDE_GPU) if culprits else (advice.AUDIT, advice.HIDE_GPU),
        variables=tuple(variables),
        chain=ends if len(set(ends)) == 2 else (),
        cause=Cause("pinned-group", (group.device,)),
    )


def _moved(group: ColocationGroup, platform: Platform) -> Finding:
    """The warning that soft placement gives when it moves a group, variables and all, to the CPU."""
    culprits = group.culprits
    expected = bool(culprits) and all(map(guess_roles.is_host_work, culprits))
    history, supplied = platform.kernel_advice(() if expected else culprits, {})
    cause = f": no kernel for {phrases.join_truncated(culprits, 4)}" if culprits else ""
    return Finding(
        "host-work" if expected else "cpu-fallback",
        f"TensorFlow moved a group of ops and their resources from {group.device} to the CPU{cause}",
        op_types=culprits,
        ops=tuple(member.name for member in group.members if member.op in culprits),
        notes=("this is a warning: the program goes on", *history),
        suggestions=() if expected else (*supplied, advice.AUDIT),
        variables=tuple(member.name for member in group.members if member.op in _VARIABLES),
        cause=Cause("colocated"),
    )


def _missing_parts(group: ColocationGroup) -> Iterator[str]:
    yield "TensorFlow stops at the first conflict; there may be more."
    if not group.headline_node:
        yield "The headline is missing or cut off: it starts with 'Cannot assign a device'."
    if not group.supported:
        yield "The table that shows the culprit is missing: it follows 'Colocation Debug Info'."
    elif not group.table_is_whole:
        yield "The table of op types may be cut off, and with it further culprits."
    if group.supported and not group.members:
        yield "The list of members is missing, so the graph has one node for each op type."


def _add_graph(result: LogFindings, group: ColocationGroup, number: int, finding: Finding, named: set[str]) -> None:
    """Add the members, each joined to the one that pins the group: the text does not say what ties each pair."""
    members = [member for member in group.nodes if member.name not in named]
    if not members:
        return
    named.update(member.name for member in members)
    anchor = max(members, key=lambda member: (member.assigned, member.op in _VARIABLES))
    on_cpu = finding.severity != "error"
    for member in members:
        blamed = member.op in finding.op_types
        result.ops.append(
            PlacedOp(
                member.name,
                member.op,
                "CPU" if on_cpu else group.device_type,
                supported=group.supported.get(member.op, ()),
                role=guess_roles.role_of(member.op) if not blamed else _BLAMED_ROLES.get(finding.code, "conflict"),
                layer=messages.layer_of(member.name),
                group=number,
                on_host=on_cpu,
            )
        )
        if member is not anchor:
            result.edges.append(Edge(anchor.name, member.name, "colocation"))
