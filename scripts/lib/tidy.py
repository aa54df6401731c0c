"""Runs clang-tidy on each of our translation units that has not passed before with the same content.

Usage, from the repository's root and after a build: tidy.py CACHE_FOLDER
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-14"
ROOT = Path.cwd()
BUILD = ROOT / "build"


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def included_files() -> dict[str, list[str]]:
    """What the compiler read for each object file, as Ninja recorded it."""
    records = (record.splitlines() for record in output_of("ninja", "-C", str(BUILD), "-t", "deps").split("\n\n"))
    return {lines[0].split(": #deps")[0]: [line.strip() for line in lines[1:]] for lines in records if lines}


@functools.cache
def digest(path: str) -> str:
    return hashlib.sha256((BUILD / path).read_bytes()).hexdigest()


def cache_key(command: str, files: list[str], version: str) -> str:
    configs = [str(ROOT / ".clang-tidy"), str(ROOT / "tests/.clang-tidy")]
    contents = sorted({digest(path) for path in files + configs})
    flags = command.replace(str(ROOT), "").replace(" -Werror", "")
    return hashlib.sha256(json.dumps([version, flags, contents]).encode()).hexdigest()


def check(source: str, stamp: Path) -> bool:
    # GCC's warnings are the build's business; clang does not know some of their flags.
    command = [TIDY, "-p", str(BUILD), "--quiet", "--extra-arg=-w", source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    cache = Path(sys.argv[1])
    cache.mkdir(parents=True, exist_ok=True)
    version = output_of(TIDY, "--version").split("Host CPU")[0]
    includes = included_files()
    stamps = {}
    for unit in json.loads((BUILD / "compile_commands.json").read_text()):
        if unit["file"].endswith(".cc") and not Path(unit["file"]).is_relative_to(BUILD):
            target = unit["command"].split(" -o ")[1].split()[0]
            stamps[unit["file"]] = cache / cache_key(unit["command"], includes[target], version)
    pending = {source: stamp for source, stamp in stamps.items() if not stamp.exists()}
    print(f"clang-tidy: {len(pending)} of {len(stamps)} files to check", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check, pending, pending.values()))) else 1


if __name__ == "__main__":
    sys.exit(main())
