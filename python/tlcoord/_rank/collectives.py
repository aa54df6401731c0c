"""Reads PyTorch's flight recorder, which lists the collectives that a rank has begun."""

import json
import sys
from typing import Any

# A release may lack either.
_GLOO_DUMP = "_dump_fr_trace_json"
_NCCL_DUMP = "_dump_nccl_trace_json"
_WITH_EQUAL_INPUTS = ("all_reduce", "broadcast")


def _dumps(with_entries: bool) -> list[dict[str, Any]]:
    bindings = sys.modules.get("torch._C._distributed_c10d")
    names = [_GLOO_DUMP, _NCCL_DUMP] if sys.modules["torch"].cuda.is_initialized() else [_GLOO_DUMP]
    return [json.loads(getattr(bindings, name)(with_entries, True)) for name in names if hasattr(bindings, name)]


def is_any_pending() -> bool:
    return any(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"])
        for dump in _dumps(with_entries=False)
        for group in dump.get("pg_status", {}).values()
    )


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    group, description = entry["process_group"]
    operation = entry["profiling_name"].partition(":")[2]
    inputs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False) if operation in _WITH_EQUAL_INPUTS else ()
    return {
        "group": group,
        "description": description if description not in ("", "undefined") else f"group {group}",
        "operation": operation,
        "sequence": entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        "inputs": ", ".join(f"{dtype}{sizes}" for dtype, sizes in inputs)[:100],
    }


def describe_pending() -> dict[str, Any]:
    """The rank's process groups, and the oldest unfinished collective of each."""
    groups: list[str] = []
    oldest: dict[str, dict[str, Any]] = {}
    for dump in _dumps(with_entries=True):
        groups += dump.get("pg_config", {})
        for entry in dump.get("entries", ()):
            if not entry["retired"]:
                oldest.setdefault(entry["process_group"][0], _describe(entry))
    return {"groups": groups, "pending": list(oldest.values())}
