"""What sitecustomize starts, before the user's script is read."""

import faulthandler
import os
import sys

from tlcoord._rank import folder, imports

_DUMP_SIGNAL = 23  # SIGURG, as in worker/keeper/python_stacks.h


def begin() -> None:
    if not folder.exists():
        return
    stacks = folder.open_to_append("stacks.txt")
    is_program = folder.is_keepers_child()
    preloaded = None
    if is_program and os.path.lexists(folder.path("go")):
        from tlcoord._rank import spare

        preloaded = spare.wait_for_start()
    faulthandler.register(_DUMP_SIGNAL, stacks, all_threads=True)
    records = is_program and os.path.exists(folder.path("imports"))
    watch = imports.ImportWatch(imports.Recorder() if records else None, stacks)
    sys.meta_path.insert(0, watch)
    if preloaded is not None:
        preloaded.hide_until_imported(watch)
