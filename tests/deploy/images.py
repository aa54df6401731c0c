"""Builds the Dockerfiles with Buildah, on a bare Debian with Python in place of a registry's base image."""

import json
from dataclasses import dataclass
from pathlib import Path

from sandbox import PATH, REPOSITORY, python_wheels, run


@dataclass
class Image:
    root: Path
    environment: dict


class ImageStore:
    def __init__(self, sandbox):
        folder = sandbox.new_folder()
        # No network, so that nothing can be pulled.
        self._buildah = ["unshare", "--net", "buildah", "--storage-driver=vfs"]
        self._buildah += ["--root", folder / "root", "--runroot", folder / "run"]
        container = self._run("from", "scratch")
        root, _ = sandbox.copy_on_write(*sandbox.debian_with("python3-venv"))
        self._run("add", container, root, "/")
        self._run("add", container, python_wheels(), "/wheels")
        self._run("config", "--env", "PIP_NO_INDEX=1", "--env", "PIP_FIND_LINKS=/wheels", container)
        self._run("config", "--env", f"PATH={PATH}", container)
        self._run("commit", "--rm", container, "debian")

    def _run(self, *arguments):
        return run(*self._buildah, *arguments).strip()

    def build(self, tag, dockerfile, context, **arguments):
        flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        flags += ["--isolation=chroot", "--pull-never", f"--file={REPOSITORY / dockerfile}", f"--tag={tag}"]
        self._run("build", *flags, REPOSITORY / context)

    def unpack(self, tag):
        container = self._run("from", "--pull-never", tag)
        variables = json.loads(self._run("inspect", container))["OCIv1"]["config"]["Env"]
        return Image(Path(self._run("mount", container)), dict(entry.split("=", 1) for entry in variables))
