"""Finds out which environment variables the imports of a spare depend on."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

# Native libraries read these as they are loaded, where Python cannot see it.
_NATIVE_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "RAYON_", "MALLOC_", "LD_"),
    *("ATEN_", "TORCH_", "PYTORCH_", "CUDA_", "CUDNN_", "CUBLAS_", "NVIDIA_", "HIP_", "ROCR_", "GLOG_", "ARROW_"),
)


def are_native(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.startswith(_NATIVE_PREFIXES)}


class _ListedName(str):
    """A name that came from iterating over the environment, as a copy of it does."""


class EnvironmentReads:
    """While it is active, os.environ notes the names that are looked up.

    Many packages copy the whole environment for a subprocess, which is harmless. A copy counts only if it is kept.
    """

    def __init__(self) -> None:
        self.latest: set[str] = set()  # looked up since it was last entered
        self._looked_up: set[str] = set()
        self._copied: dict[str, str] = {}
        self._plain: Any = type(os.environ)

    def __enter__(self) -> None:
        self.latest = set()
        looked_up, copied, plain = self.latest, self._copied, self._plain

        class Noting(plain):  # type: ignore[valid-type,misc]
            def __iter__(self) -> Iterator[str]:
                return map(_ListedName, plain.__iter__(self))

            def __getitem__(self, name: str) -> str:
                if not isinstance(name, _ListedName):
                    looked_up.add(name)
                    return str(plain.__getitem__(self, name))
                value = plain.__getitem__(self, name)
                if copied.get(name) != value:
                    copied[str(name)] = _ListedName(value)  # an object of its own, whose references can be counted
                return copied[name]

        os.environ.__class__ = Noting

    def __exit__(self, *_error: object) -> None:
        os.environ.__class__ = self._plain
        self._looked_up |= self.latest

    def names(self) -> set[str]:
        unshared = {"": _ListedName()}
        kept = {name for name in self._copied if sys.getrefcount(self._copied[name]) > sys.getrefcount(unshared[""])}
        return self._looked_up | kept
