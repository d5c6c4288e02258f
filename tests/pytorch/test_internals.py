import re
from pathlib import Path

import refold.torch

# An import, or an attribute of anything but our own objects. Operators' names are not private.
PRIVATE = re.compile(r"^from torch.*[. ]_|(?<!self)(?<!aten)\._(?!_|replace\b)\w+|\"_[a-z]", re.M)


def test_one_file_uses_the_private_parts_of_pytorch():
    files = Path(refold.torch.__file__).parent.glob("*.py")
    assert [file.name for file in files if PRIVATE.search(file.read_text())] == ["internals.py"]
