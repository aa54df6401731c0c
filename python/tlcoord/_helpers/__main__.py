"""Calls `main(request)` of the module that the argument names. Any Python 3 must be able to parse this file."""

import os
import sys

_LIBRARIES = ("huggingface_hub", "jinja2", "pyarrow")


def run(name: str) -> None:
    import importlib
    import json

    from tlcoord._helpers import channel

    def end(kind: bytes, message: object) -> None:
        channel.write_frame(kind, str(message).encode(errors="replace"))

    try:
        if sys.version_info < (3, 10):  # noqa: UP036
            raise channel.Missing("Python 3.10 or later")
        importlib.import_module("tlcoord._helpers." + name).main(json.loads(sys.stdin.buffer.read()))
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:
            raise
        end(b"M", "the Python library " + error.name)
    except channel.Missing as error:
        end(b"M", error)
    except channel.Refusal as error:
        end(b"R", error)
    except channel.Failure as error:
        end(b"F", error)
    else:
        end(b"E", "")


if __name__ == "__main__":
    # This copy of the package belongs to the calling program, so it goes before any that the interpreter has.
    _folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [os.path.dirname(os.path.dirname(_folder))] + [entry for entry in sys.path if entry != _folder]
    run(sys.argv[1])
