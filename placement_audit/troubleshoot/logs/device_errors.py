"""The errors that say something is on the wrong device, or that a device has no kernel or compiler for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from placement_audit.codes import Cause
from placement_audit.graph import op_facts
from placement_audit.report import advice
from placement_audit.report.model import Finding, Suggestion
from placement_audit.support.iterables import unique
from placement_audit.troubleshoot.installing import incompatible
from placement_audit.troubleshoot.logs import messages
from placement_audit.troubleshoot.logs.colocation_table import ColocationGroup
from placement_audit.troubleshoot.logs.messages import DEVICE, Message
from placement_audit.troubleshoot.logs.platform import Platform, no_gpu

UNKNOWN_XLA = Cause("unknown-compilation")
_XLA_CAUSES = (
    "usual causes: jit_compile=True, the optimizers of TensorFlow 2.11, a grouped convolution (as in ConvNeXt), "
    "or a SavedModel that was exported with XLA on"
)
_GPU_ONLY = ("Cudnn", "Nccl")  # a build without CUDA lists no kernel at all for these
_PINNED = "doesnothaveregisteredOpKernelsupportfor"


def _mismatch(headline: str, *fixes: Suggestion) -> Finding:
    return Finding("device-mismatch", headline, suggestions=fixes, cause=Cause("two-devices"))


def _resource_elsewhere(message: Message, platform: Platform) -> Finding | None:
    device = messages.short_device(message.find(rf"locatedindevice({DEVICE})", 2000))
    if not device:  # the phrase is common outside TensorFlow
        return None
    user = messages.short_device(message.find(rf"fromdevice({DEVICE})", 2000)) or "another device"
    in_pipeline = "user-definedfunctionpassedto" in message.before[-400:]
    fix = advice.MODEL_OUT_OF_PIPELINE if in_pipeline else advice.ONE_DEVICE
    finding = _mismatch(f"Code that runs on {user} uses a variable that lives on {device}", fix, advice.HIDE_GPU)
    if resource := message.find(r"^Tryingtoaccessresource([\w./:-]{1,500}?)(?:\(defined|locatedin)"):
        finding = replace(finding, notes=(f"the variable is {resource}",), variables=(resource,))
    return message.about(finding)


def _resource_edge(message: Message, platform: Platform) -> Finding:
    op = message.find(r"dstnodeisname='[^']{1,500}'\(op='(\w{1,100})'", 3000)
    node = message.find(r"dstnodeisname='([^']{1,500})'", 3000) or message.node
    headline = f"{op or 'One op'} needs resources that live on {_two_devices(message)}"
    return message.about(_mismatch(headline, advice.ONE_DEVICE, advice.HIDE_GPU), op, node)


def _cannot_colocate(message: Message, platform: Platform) -> Finding | None:
    if "doingsoresultedinthefollowingerror" in message.before[-100:]:
        return None  # a placement log quotes the error that soft placement has just passed over
    on_edge = "connectedbyareference" in message.before[-400:]  # fatal even with soft placement
    fixes = (advice.ONE_DEVICE, advice.AUDIT) if on_edge else (advice.SOFT_PLACEMENT, advice.ONE_DEVICE)
    if message.find("nodevicetypesupportsboth", 5000):
        headline, cause = "Two ops must share a device, but no device has kernels for both", Cause("no-common-device")
        finding = Finding("colocation-conflict", headline, _one_sided(message), suggestions=fixes, cause=cause)
    else:
        finding = _mismatch(f"Two ops must share a device, but were sent to {_two_devices(message)}", *fixes)
    nodes = unique(re.findall(r"\{\{colocation_?node([\w./-]{1,500})\}\}", message.text[:3000]))
    return message.about(replace(finding, ops=nodes))


def _one_sided(message: Message) -> tuple[str, ...]:
    """The op types, in the tables of both groups, that run on the CPU alone or not on it at all."""
    starts = [message.start + match.start() for match in re.finditer("ColocationDebugInfo", message.text)][:2]
    tables = (replace(message, start=start, end=end) for start, end in pairwise([*starts, message.end]))
    rows = (row for table in tables for row in ColocationGroup(table).supported.items())
    return tuple(sorted({op for op, on in rows if "CPU" not in on or not any(map(messages.is_accelerator, on))}))


def _two_devices(message: Message) -> str:
    devices = unique(map(messages.short_device, re.findall(DEVICE, message.text[:5000])))
    return " and ".join(sorted(devices[:2])) if len(devices) > 1 else "two devices"


def _no_such_device(message: Message, platform: Platform) -> Finding:
    device = messages.short_device(message.find(DEVICE, 200)) or "GPU:0"
    if device.endswith(":0") and not platform.announced_gpu:
        return no_gpu(f"{device} was asked for, and does not exist", messages.device_type(device))
    return absent_device(device, message)


def absent_device(device: str, message: Message) -> Finding:
    finding = _mismatch(f"Ops were sent to {device}, which this process does not have", advice.SOFT_PLACEMENT)
    notes = (f"its devices are {', '.join(message.available)}",) if message.available else ()
    return message.about(replace(finding, notes=notes, cause=Cause("no-such-device", (device,))))


def _no_xla(message: Message, platform: Platform) -> Finding:
    if "_update_step_xla" in message.before:
        cause, fixes = Cause("compiled-optimizer"), [advice.LEGACY_OPTIMIZER, advice.OPTIMIZER_WITHOUT_XLA]
        note = "the optimizer compiles its update"
    elif "_jit_compiled_convolution" in message.before or "conv" in (messages.layer_of(message.node) or ""):
        cause, fixes = Cause("compiled-function"), [advice.UNGROUPED_CONVOLUTION]
        note = "the call comes from a convolution: one with groups is always compiled"
    else:
        cause, fixes, note = UNKNOWN_XLA, [advice.NO_JIT, advice.LEGACY_OPTIMIZER], _XLA_CAUSES
    fixes += [*platform.if_metal(advice.REWRITE_WITHOUT_XLA), advice.HIDE_GPU]
    headline = "Something is compiled with XLA, and the GPU has no XLA compiler"
    finding = Finding("xla-unsupported", headline, notes=(note,), suggestions=tuple(fixes), cause=cause)
    return message.about(finding, node=message.node)


def _no_kernel_anywhere(message: Message, platform: Platform) -> Finding:
    op = message.find(r"supportOp'(\w{1,100})'|=(\w{1,100})\[|registeredforop(\w{1,100}):|\[Op:(\w{1,100})\]", 5000)
    kernels = {device for device, _ in message.kernels}
    needs_gpu = "CPU" not in kernels and ("GPU" in kernels or op.startswith(_GPU_ONLY))
    devices = message.available
    # Eager errors list no devices; but had there been a GPU, a kernel without constraints would have matched.
    if needs_gpu and ("GPU" not in devices if devices else ("GPU", "") in message.kernels):
        listed = f", and the devices are {', '.join(devices)}" if devices else ""
        return no_gpu(f"{op or 'the op'} runs on a GPU only{listed}")
    node = message.find(r"usedby(?:\{\{)?node([\w./-]{1,500}?)(?:\}\}|\(definedat|withthese)", 1000)
    return missing(op, "", message, platform, node)


def _no_kernel_here(message: Message, platform: Platform) -> Finding:
    op = message.find(r"^Noregistered'(\w{1,100})'")
    return missing(op, message.find(r"OpKernelfor'?([A-Z_]{2,20})'?devices", 200), message, platform)


def _pinned(message: Message, platform: Platform) -> Finding:
    start = message.start + len(_PINNED)
    op = message.whole.first_word(start, min(message.end, start + 100)).partition("[")[0].strip("\"'.,")
    device = messages.device_type(message.before[-80:].rstrip("'"))
    return missing(op if op.isidentifier() else "", device, message, platform)


def _without_soft_placement(message: Message, platform: Platform) -> Finding:
    device = messages.device_type(message.find(DEVICE, 200)) or "GPU"
    if message.lacks(device):
        return no_gpu(f"the {device} was asked for, and the devices are {', '.join(message.available)}", device)
    return missing(message.find(r"\[Op:(\w{1,100})\]", 5000), device, message, platform, requested=True)


def _duplicated(message: Message, platform: Platform) -> Finding:
    op = message.find(r"""op:"(\w{1,100})"|\[Op:(\w{1,100})\]""", 5000)
    headline = f"Two kernels are registered for {op or 'one op'} on the same device"
    note = "a GPU plugin is loaded into a TensorFlow that has its own GPU kernels, or that is newer than it"
    return message.about(incompatible("ambiguous-kernel", headline, [note], advice.DOCTOR), op)


READERS: dict[str, Callable[[Message, Platform], Finding | None]] = {  # by the pattern that starts the message
    "NoOpKernelwasregisteredtosupport|Couldnotfind(?:valid)?devicefornode": _no_kernel_anywhere,
    r"Noregistered(?='\w{1,100}'OpKernel)": _no_kernel_here,
    _PINNED: _pinned,
    "Couldnotsatisfydevicespecification": _without_soft_placement,
    "Multiple(?:Default)?OpKernelregistrations": _duplicated,
    "Unabletofindanydevicesforspec": _no_such_device,
    "Cannotplacethegraphbecauseareference": _resource_edge,
    messages.CANNOT_COLOCATE: _cannot_colocate,
    "Tryingtoaccessresource": _resource_elsewhere,
    "couldnotfindregistered(?:platformwithid|compilerforplatform)|Couldnotfindcompilerforplatform": _no_xla,
}


def missing(
    op: str, device: str, message: Message, platform: Platform, node: str = "", *, requested: bool = False
) -> Finding:
    """The finding for an op with no kernel on `device`, or on any if that is empty.

    `requested` is for an op that a tf.device scope sent there.
    """
    dtype = message.dtypes.get("T") or message.dtypes.get("dtype")
    notes = []
    if message.find("<noregisteredkernels"):
        notes.append("this build of TensorFlow has no kernel for it at all")
    listed = [types for where, types in message.kernels if where == device or not (device or where.startswith("XLA"))]
    # With no dtype in the message, a kernel that is listed and yet does not match shows that the dtype is at fault.
    is_number = dtype not in ("float32", "string", "variant", "resource") if dtype else not device
    other_dtype = is_number and any("DT_FLOAT]" in types or "DT_FLOAT," in types for types in listed)
    if other_dtype:
        notes.append("it has one for float32, so the dtype is the cause")
    if op == "Expm1":
        notes.append("TensorFlow's optimizer turns exp(x) - 1 into Expm1 after the ops are placed")
    on_gpu = op and (device == "GPU" or (not device and not other_dtype and "GPU" in message.available))
    history, supplied = platform.kernel_advice((op,) if on_gpu else (), message.dtypes)
    fixes = tuple(_suggestions(op, device, supplied, other_dtype=other_dtype, requested=requested))
    kernel = f"{dtype} kernel" if dtype else "kernel"
    finding = Finding(
        "missing-kernel",
        f"{op or 'An op whose name is cut off'} has no {kernel} on {f'the {device}' if device else 'any device'}",
        notes=(*notes, *history),
        suggestions=fixes or (advice.DOCTOR,),
        cause=Cause("held-to-device", (device,)) if requested else Cause("no-kernel"),
    )
    return message.about(finding, op, node or message.node)


def _suggestions(
    op: str, device: str, supplied: list[Suggestion], *, other_dtype: bool, requested: bool
) -> Iterator[Suggestion]:
    if device.startswith("XLA_"):
        yield advice.NO_JIT
    if requested:
        yield advice.SOFT_PLACEMENT
    if other_dtype:
        yield advice.FLOAT32
    if op == "Expm1":
        yield advice.turn_off_pass(op, "arithmetic_optimization")
    yield from supplied
    if op_facts.is_fused_rnn(op):
        yield advice.UNFUSED_RNN
    if messages.is_accelerator(device) or op_facts.is_fused_rnn(op):
        yield advice.HIDE_GPU
