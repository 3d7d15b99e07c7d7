"""tools/layers.py, which `./dev lint` runs on the checkout, on small trees with one fault each."""

import subprocess
import sys

import pytest

SOUND = {
    "include/fatops/view.h": "",
    "include/fatops/blur.h": '#include "fatops/view.h"',
    "ops/core/call.h": '#include <vector>\n#include "fatops/view.h"',
    "ops/blur/problem.h": '#include "core/call.h"',
    "ops/blur/blur.cpp": '#include "warp/problem.h"',
    "ops/warp/problem.h": "",
    "python/fatops/__init__.py": "from fatops import dropin\nfrom fatops._ops.blur import blur",
    "python/fatops/_ops/blur.py": "import numpy\nfrom fatops._ops import warp",
    "python/fatops/_ops/warp.py": "",
    "python/fatops/_for_dropins.py": "from fatops._ops.warp import warp",
    "python/fatops/nn/__init__.py": "import fatops",
    "python/fatops/dropin/__init__.py": "from fatops.dropin import _hook",
    "python/fatops/dropin/_hook.py": "from fatops import __version__, nn\nfrom fatops._for_dropins import warp",
}
FAULTS = [
    ("ops/core/call.h", '#include "fatops/blur.h"', "call.h:1: include/fatops/blur.h is in the layer 'operators'"),
    ("ops/core/call.h", "#include <warp/problem.h>", "which is above 'foundation'"),
    ("ops/warp/problem.h", '#include "problem.h"', "a circle: ops/warp/problem.h -> ops/warp/problem.h"),
    ("ops/warp/warp.cu", '#include "blur/problem.h"', "a circle: ops/blur -> ops/warp -> ops/blur"),
    ("python/fatops/_ops/warp.py", "def warp():\n    import fatops.nn", "warp.py:2: python/fatops/nn/__init__.py is"),
    ("python/fatops/_ops/warp.py", "from . import blur", "a circle: python/fatops/_ops/blur.py -> "),
    ("python/fatops/dropin/_hook.py", "from .._ops.warp import warp", "python/fatops/_ops/warp.py is private"),
    ("python/fatops/dropin/_hook.py", "from fatops.nn import _Layer", "_Layer of python/fatops/nn/__init__.py is priv"),
    ("python/fatops/extras.py", "", "python/fatops/extras.py: it is in no layer"),
]


@pytest.fixture
def check(root, tmp_path):
    def run(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, root / "tools" / "layers.py", tmp_path]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        return done.returncode, done.stdout

    return run


def test_a_sound_tree_passes(check):
    assert check(SOUND) == (0, "")


@pytest.mark.parametrize(("file", "text", "finding"), FAULTS)
def test_a_fault_is_named(check, file, text, finding):
    status, printed = check({**SOUND, file: text})
    assert status == 1
    assert finding in printed
