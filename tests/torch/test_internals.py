import ast
from pathlib import Path

import refold.torch


def private_names(file):
    """Those that it imports, or reaches from anything but its own objects and the operators."""
    names, own = [], ("self", "super()", "aten", "torch.ops.aten")
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            names += ".".join(paths).split(".")
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in own:
            names.append(node.attr)
    return {name for name in names if name[:1] == "_" != name[1:2]} - {"_replace", "_asdict"}


def test_one_file_uses_the_private_parts_of_pytorch():
    files = Path(refold.torch.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private_names(file)] == ["internals.py"]
