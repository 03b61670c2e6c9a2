"""Find the private names of TensorFlow and Keras in this package's source, so that no list of them is kept by hand."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import placement_audit

PACKAGE = Path(placement_audit.__file__).parent
COMPAT_FILES = sorted((PACKAGE / "compat").glob("[a-z]*.py"))

_PRIVATE = re.compile(r"_(?!placement_audit)[A-Za-z]\w*")
_MODULE = re.compile(r"(tensorflow\.python|(tf_)?keras\.src)(\.\w+)+")
_NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "patch", "patched")


class Use(NamedTuple):
    """`owner` is an expression for kind "exact", the name of a local for "attribute", and else empty."""

    file: str
    kind: str  # exact, attribute, module, keras module or word
    owner: str
    name: str

    def __str__(self):
        return f"{self.file}: {self.owner}{'.' * bool(self.owner)}{self.name}"


def _member_uses(file, modules, owner, name):
    expression = ast.unparse(owner)
    if _root(owner) in modules or re.fullmatch(r"(self|keras)\.internal\('[\w.]+'\)", expression):
        yield Use(file, "exact", expression, name)
    elif _PRIVATE.fullmatch(name) and name not in _NAMED_TUPLE and expression not in ("self", "cls", "os"):
        yield Use(file, "attribute", owner.id if isinstance(owner, ast.Name) else "", name)


def uses_in(path):
    tree = ast.parse(path.read_text())
    modules = _private_imports(tree)
    found, seen = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                found.update(_member_uses(path.stem, modules, owner, name))
            case ast.Call(func=ast.Attribute(attr="internal"), args=[ast.Constant(value=str(name))]):
                found.add(Use(path.stem, "keras module", "", name))
            case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(value=str(name)) as text, *_]):
                if function in _BY_NAME:
                    seen.add(text)
                    found.update(_member_uses(path.stem, modules, owner, name))
            case ast.Tuple(elts=[owner, ast.Constant(value=str(name)) as text, *_]) if _root(owner) in modules:
                seen.add(text)
                found.update(_member_uses(path.stem, modules, owner, name))
            case ast.JoinedStr(values=parts) | ast.Call(func=ast.Name(id="TypeVar"), args=parts):
                seen.update(parts)
            case ast.Constant(value=str(text)) if node not in seen:
                if _PRIVATE.fullmatch(text) or _MODULE.fullmatch(text):
                    found.add(Use(path.stem, "word" if text[0] == "_" else "module", "", text))
    return found


def _private_imports(tree):
    """The names that the file binds, at its top level, to something from a private module."""
    nested = {inner for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) for inner in ast.walk(node)}
    return {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node not in nested
        if node.module.startswith(("tensorflow.python", "placement_audit.compat.tensorflow"))
        for alias in node.names
        if alias.name != "tf"
    }


def _root(node):
    """The name at the start of a dotted chain, which may pass through `context.context()`."""
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Call) and ast.unparse(node) == "context.context()"):
        node = node.value if isinstance(node, ast.Attribute) else node.func
    return node.id if isinstance(node, ast.Name) else None
