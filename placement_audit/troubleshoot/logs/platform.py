"""Which machine wrote the log, and the advice that depends on that."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from placement_audit.codes import Cause
from placement_audit.report import advice, upgrades
from placement_audit.report.model import Edge, Finding, PlacedOp, Suggestion
from placement_audit.targets import Target
from placement_audit.troubleshoot.installing import MacSetup

IF_A_MAC = "this holds if the text is from a Mac, which it does not show"

# These are for text without whitespace. Of the Pythons, the one that holds TensorFlow is the likeliest to count.
_PYTHONS = (
    r"[pP]ython/?(3\.\d{1,2})/(?:lib/python/)?(?:site|dist)-packages/(?:tensorflow|keras|tf_?keras)",
    r"(?:usingCPython|ABItag\(e\.g\.,cp|implementationtag\(e\.g\.,cp)(3\.?(?:[12]\d|[6-9]))",
    r"lib/python(3\.\d{1,2})/|Python\.framework/Versions/(3\.\d{1,2})/|[pP]ython/(3\.\d{1,2})/lib",
    r"[pP]ython(?<!equires.ython)(?<!equires-.ython)(?<!different.ython)(?:[vV]ersion)?[:=@]{0,2}"
    r"(3\.(?:[12]\d|[6-9]))(?![\d.]{0,5},<)|-cp(3\d{1,2})-|cpython-(3\d{1,2})-",
)
_MACOS = re.compile(r"(?:macOS(?:[A-Z][a-z]{2,12}){0,2}[:-]?|ProductVersion:)(1[1-5]|2[6-9])\.\d")
# The loader and uv name the running Python's processor outright.
_RUNNING = re.compile(r"(?:need'?\(?|(?:onmacOS\(|platformtag\(e\.g\.,)macosx_\d\d_\d{1,2}_)(x86_?64|arm64)")
# A wheel that was rejected, and the Python that an installer itself runs on.
_MISLEADING = re.compile(
    r"-(?:cp|py)\d{1,3}-[\w.-]{1,200}\.whl(?=isnotasupported)|python3\.\d{1,2}/site-packages/(?:poetry|pipenv|conda)"
)
_MAC = re.compile(
    r"(?<!:)/Users/|macOS|(?i:macbook|mac-?mini|mac-?studio)|osx-(?:arm)?64|e\.g\.,macosx|/opt/homebrew"
    r"|/Library/Frameworks|M1/M2Macs|zsh:|Metaldevice"
)
_NO_MAC = re.compile(
    r"You'reon(?:Linux|Windows)|platformtag\(e\.g\.,(?:manylinux|musllinux|win)|/(?:linux|win)-(?:64|aarch64)"
    r"|(?<![a-z])[Cc]:[Uu]sers|/home/\w|/dist-packages/|/bin/sh-c"
)
_X86 = re.compile(r'CodeType:X86-64|"cpuType":"X86-64"|macosx_\d\d_\d{1,2}_x86_64|osx-64|x86_64-apple-darwin')
_ARM = re.compile(r'CodeType:ARM-64|"cpuType":"ARM-64"|macosx_\d\d_\d{1,2}_arm64|osx-arm64')
_APPLE_SILICON = re.compile(r"AppleM\d|\(Translated\)|\"translated\":true|have'?arm64|AGXG\d")
_INTEL_MAC = re.compile(r"Metaldevicesetto:(?:AMD|Intel)|X86-64\(Native\)")
_GPU_SIGNS = {  # in this order: a Linux wheel speaks of CUDA whatever the GPU
    "metal": "METAL|Metaldevice|metal_plugin|tensorflow-metal|tensorflow_macos|MetalPerformanceShaders",
    "directml": "DirectML|directml|device:DML",
    "cuda": "computecapability|cuda_|libcud|cudart|NVIDIA|XLA_GPU",
}
_GPU_SEEN = re.compile(r"Metaldevicesetto|Creat(?:ed|ing)(?:TensorFlow)?device\(?/[\w/:]{0,60}(?:GPU|gpu|DML|XPU):")
_MAX_LOOKUPS = 8


class Platform:
    """What a log, without its whitespace, shows of its machine. A `target` that the caller knows outranks that."""

    def __init__(self, text: str, target: Target | None) -> None:
        self.text, self.target = text, target
        gpu = next((kind for kind, signs in _GPU_SIGNS.items() if re.search(signs, text)), None)
        self.name = target.name if target else gpu or "an unnamed machine"
        self.plugin = target.plugin if target else None
        self.is_metal = self.plugin is not None if target else gpu == "metal"
        self.may_be_metal = self.is_metal or (target is None and gpu is None)
        self.is_mac = bool(_MAC.search(text) or _APPLE_SILICON.search(text))
        self.is_no_mac = target is None and not self.is_mac and bool(_NO_MAC.search(text))  # but Linux or Windows
        self.may_be_a_mac = self.may_be_metal and not self.is_no_mac
        self.announced_gpu = bool(_GPU_SEEN.search(text))  # in a start-up line
        self._where = "" if self.is_metal else "on a Mac, "

    @cached_property
    def machine(self) -> MacSetup:
        text = _MISLEADING.sub("", self.text)
        found = next(filter(None, (re.search(pattern, text) for pattern in _PYTHONS)), None)
        python = next(filter(None, found.groups())) if found else None
        macos, needs, is_intel = _MACOS.search(text), _RUNNING.search(text), bool(_INTEL_MAC.search(text))
        is_x86 = needs[1] != "arm64" if needs else is_intel or bool(_X86.search(text) and not _ARM.search(text))
        return MacSetup(
            python=python and f"3.{python[1:].lstrip('.')}",
            macos=macos[1] if macos else None,
            python_is_x86=is_x86,
            apple_silicon=False if is_intel else True if _APPLE_SILICON.search(text) else None,
        )

    def kernel_advice(self, op_types: Sequence[str], dtypes: Mapping[str, str]) -> tuple[list[str], list[Suggestion]]:
        """Notes on which releases have each op's kernel; and the rewrites or the upgrade that would supply them."""
        if not op_types or not self.may_be_metal:
            return [], []
        needs = [(op, dtypes) for op in op_types[:_MAX_LOOKUPS]]
        notes = [self._where + upgrades.kernel_history(*need) for need in needs]
        # No replacement has a kernel for these either.
        is_wide = (dtypes.get("T") or dtypes.get("dtype")) in ("float64", "complex64", "complex128")
        rewrites = [] if is_wide else self.rewrite_advice(op_types)
        if len(needs) < len(op_types):
            return notes, rewrites
        return notes, rewrites + self.if_metal(*upgrades.upgrade(needs, self.target, self.machine.working_pairs()))

    def rewrite_advice(self, op_types: Sequence[str]) -> list[Suggestion]:
        """`enable_rewrites()`, if it replaces one of these op types."""
        from placement_audit.transforms import selection  # loads every family of rewrites

        replaced = list(selection.fixable(op_types, self.target))
        return self.if_metal(advice.enable_rewrites(replaced)) if replaced else []

    def if_metal(self, *suggestions: Suggestion) -> list[Suggestion]:
        """Advice for a Mac: hedged if the text shows no GPU, and left out if it shows another."""
        return [replace(each, title=self._where + each.title) for each in suggestions if self.may_be_metal]


@dataclass
class LogFindings:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    ops: list[PlacedOp] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    incomplete: bool = False  # something was seen that rules out "clean"

    def add(self, *outcomes: Finding | str) -> None:
        """Add findings, and sentences that each rule out "clean"."""
        self.findings += [each for each in outcomes if isinstance(each, Finding)]
        if doubts := [each for each in outcomes if isinstance(each, str)]:
            self.unchecked += doubts
            self.incomplete = True

    @property
    def has_failed(self) -> bool:
        return any(finding.severity == "error" or finding.code == "no-gpu" for finding in self.findings)


def no_gpu(evidence: str, device: str = "GPU") -> Finding:
    message = f"No {device} is visible to TensorFlow, so nothing is missing a kernel"
    return Finding("no-gpu", message, notes=(evidence,), suggestions=(advice.DOCTOR,), cause=Cause("absent"))
