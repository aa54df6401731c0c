"""The table of results, and the archive that holds it with the logs."""

import dataclasses
import io
import tarfile
import time

MOST_LOG_BYTES = 12 << 20  # all logs together, before compression


@dataclasses.dataclass
class Row:
    stage: str
    check: str
    passed: bool
    seconds: float
    found: str

    def cells(self):
        return [self.stage, self.check, "ok" if self.passed else "FAILED", f"{self.seconds:.0f}", self.found]


def both_ends(content, most):
    if len(content) <= most:
        return content
    return content[: most // 2] + f"\n[{len(content) - most} bytes left out]\n".encode() + content[-(most // 2) :]


class Report:
    def __init__(self, scratch, destination):
        self.rows = []
        self._scratch = scratch
        self._name = time.strftime("gpu-check-%Y%m%d-%H%M%S")
        destination.mkdir(parents=True, exist_ok=True)
        self.archive = destination / f"{self._name}.tar.gz"

    def logs_of(self, stage):
        folder = self._scratch / stage
        folder.mkdir()
        return folder

    def add(self, row):
        self.rows.append(row)
        stage, check, result, _, found = row.cells()
        print(f"{stage}: {check}: {result}: {found}", flush=True)

    def table(self):
        lines = ["| Stage | Check | Result | Seconds | Found |", "|---|---|---|--:|---|"]
        lines += ["| " + " | ".join(cell.replace("|", "\\|") for cell in row.cells()) + " |" for row in self.rows]
        failures, seconds = sum(not row.passed for row in self.rows), sum(row.seconds for row in self.rows)
        return "\n".join([*lines, "", f"{failures} of {len(self.rows)} checks failed, in {seconds:.0f} s."])

    def write_archive(self):
        """Replaces the archive in one step, so a run that is killed leaves that of the stages before."""
        files = {"results.md": f"{self.table()}\n".encode()}
        logs = sorted(self._scratch.glob("*/*"), key=lambda path: path.stat().st_size)
        bytes_left = MOST_LOG_BYTES
        # Smallest first, so only the largest logs lose their middle.
        for index, path in enumerate(logs):
            content = both_ends(path.read_bytes(), bytes_left // (len(logs) - index))
            files[str(path.relative_to(self._scratch))] = content
            bytes_left -= len(content)

        draft = self.archive.with_suffix(".partial")
        with tarfile.open(draft, "w:gz") as archive:
            for name, content in sorted(files.items()):
                entry = tarfile.TarInfo(f"{self._name}/{name}")
                entry.size, entry.mtime = len(content), int(time.time())
                archive.addfile(entry, io.BytesIO(content))
        draft.replace(self.archive)
