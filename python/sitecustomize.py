"""Python runs this as it starts, since tlkeeper puts this folder first in a rank's PYTHONPATH.

Any Python must be able to parse it. One that is too old for PyTorch runs as it would without tlcoord.
"""

import os
import sys

if sys.version_info >= (3, 10) and "TL_RANK_DIR" in os.environ:  # noqa: UP036
    from tlcoord._rank import startup

    startup.begin()

# Then the sitecustomize that this one hides, if there is one. Python takes the ImportError to mean that there is none.
_path = list(sys.path)
_own = sys.modules.pop("sitecustomize")
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in _path if os.path.abspath(entry) != _folder]
try:
    __import__("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _own)
    sys.path.insert(0, _folder)
