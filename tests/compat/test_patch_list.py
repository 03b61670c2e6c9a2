"""compat/patches.md lists each patch that the source makes, and no other."""

import ast
import re

from tests.compat.private_names import PACKAGE

_ROW = re.compile(r"^\| `(\S+\.py)` \|.*\|(.*)\|$", re.MULTILINE)
_PATCHERS = {"patch", "patched", "all_patched"}


def patched_names(source):
    """The names that are spelt out in calls of `patch` and `patched`. None if the module imports neither."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.endswith("compat.patch"))
    if _PATCHERS.isdisjoint(alias.name for node in imports for alias in node.names):
        return None
    calls = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _PATCHERS)
    return {name.value for call in calls for name in call.args[1:2] if isinstance(name, ast.Constant)}


def test_the_search_finds_a_patch():
    source = "from placement_audit.compat.patch import patch\npatch(a, 'b', f), patch(a, name, f)"
    assert (patched_names(source), patched_names("patch(a, 'b', f)")) == ({"b"}, None)


def test_the_list_has_a_row_for_each_module_that_patches_with_the_names_that_it_spells_out():
    found = {path.relative_to(PACKAGE).as_posix(): patched_names(path.read_text()) for path in PACKAGE.rglob("*.py")}
    rows = _ROW.findall((PACKAGE / "compat" / "patches.md").read_text())
    listed = {module: {name.rpartition(".")[2] for name in re.findall(r"`(.+?)`", what)} for module, what in rows}
    assert listed == {module: names for module, names in found.items() if names is not None}
