"""Machines for the tests: Debian root folders, processes confined to them, and a network that leads nowhere else."""

import contextlib
import functools
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PATIENCE = 180  # seconds
# Enough to install packages and to change users, and nothing that reaches the real machine.
CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"]


def run(*command, status=0, timeout=600, **options):
    """Returns standard output. `status` is the exit status to expect, or None for any."""
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, timeout=timeout, check=False, **options)
    if status not in (None, result.returncode):
        raise AssertionError(f"{shlex.join(words)} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def wait_for(what, condition):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {PATIENCE} s for {what}")
        time.sleep(0.1)
    return result


def package(pattern):
    (path,) = (REPOSITORY / "build/packages").glob(pattern)
    return path


@functools.cache
def bare_debian():
    """The least Debian 12 that can run apt."""
    root = Path(os.environ["TL_CACHE"]) / "debian-12"
    if not root.exists():
        draft = root.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        run("debootstrap", "--variant=minbase", "bookworm", draft, "http://deb.debian.org/debian")
        run("chroot", draft, "apt-get", "clean")
        draft.rename(root)
    return root


@functools.cache
def python_wheels():
    """A folder with the wheels of python/requirements.txt for Debian 12's Python, for installs with no network."""
    folder = Path(os.environ["TL_CACHE"]) / "wheels"
    download = ["download", "--only-binary=:all:", "--python-version=3.11", "--dest", folder]
    run(REPOSITORY / "build/lib/tlcoord/venv/bin/pip", *download, "-r", REPOSITORY / "python/requirements.txt")
    return folder


def confine(root, capabilities=CAPABILITIES):
    """The start of a command that becomes process 1, with `root` as its / and the caller's network."""
    return [
        *["bwrap", "--die-with-parent", "--as-pid-1", "--unshare-pid", "--unshare-ipc", "--unshare-uts"],
        *["--bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys", "--chdir", "/"],
        *["--perms", "1777", "--tmpfs", "/dev/shm", "--clearenv", "--setenv", "PATH", PATH, "--cap-drop", "ALL"],
        *[word for name in capabilities for word in ("--cap-add", f"CAP_{name}")],
    ]


class Sandbox(contextlib.ExitStack):
    """Owns what a test makes, and undoes it in reverse order."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tlcoord-deploy-")))

    def new_folder(self, mode=0o755):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        folder.chmod(mode)
        return folder

    def copy_on_write(self, *layers):
        """A root folder that starts as `layers`, topmost first. Returns it and the layer that takes its changes."""
        root, changes, work = (self.new_folder() for _ in range(3))
        options = f"lowerdir={':'.join(map(str, layers))},upperdir={changes},workdir={work}"
        run("mount", "-t", "overlay", "overlay", "-o", options, root)
        self.callback(lambda: os.path.ismount(root) and run("umount", root))
        return root, changes

    def debian_with(self, *packages):
        """Layers of a bare Debian on which apt has installed these names and files, and only what they depend on."""
        root, changes = self.copy_on_write(bare_debian())
        shutil.copy("/etc/resolv.conf", root / "etc")
        for file in filter(lambda item: isinstance(item, Path), packages):
            shutil.copy(file, root / "tmp")
        names = [f"/tmp/{item.name}" if isinstance(item, Path) else item for item in packages]
        apt = [*confine(root), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--yes", "--no-install-recommends"]
        run(*apt, "--option", "Acquire::Check-Valid-Until=false", "update")
        run(*apt, "install", *names)
        run("umount", root)
        return changes, bare_debian()

    def start(self, name, *command, **options):
        """Starts a process whose output is in `folder`/`name`.log."""
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")


class Container:
    """A running command of `confine`. It ends, with all that it started, when the sandbox does."""

    def __init__(self, sandbox, name, confinement, command):
        reading, writing = os.pipe()
        self.process = sandbox.start(name, *confinement, "--info-fd", writing, *command, pass_fds=[writing])
        os.close(writing)
        with open(reading) as pipe:
            self.pid = json.loads(pipe.read() or "{}").get("child-pid")
        assert self.pid, f"{name} did not start: {sandbox.log(name)}"
        sandbox.callback(self.stop, signal.SIGKILL)
        # Until then, its namespaces still show this machine's files.
        wait_for(f"{name} to be set up", lambda: self._program() != "bwrap")

    def _program(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return Path(f"/proc/{self.pid}/comm").read_text().strip()
        return None

    def run(self, *command, **options):
        """Runs a command inside, as root."""
        return run("nsenter", "--target", self.pid, "--all", "--root", "--wd", *command, env={"PATH": PATH}, **options)

    def stop(self, number):
        """Signals process 1, and returns its exit status."""
        if self.process.poll() is None:
            os.kill(self.pid, number)
        return self.process.wait(PATIENCE)


class Network:
    """A bridge in a namespace of its own, and hosts on it. Each is a prefix for commands."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._hosts = 1
        self._name, self.switch = self._namespace()
        run(*self.switch, "ip", "link", "add", "bridge0", "up", "type", "bridge")
        run(*self.switch, "ip", "address", "add", "10.77.0.1/16", "dev", "bridge0")

    def _namespace(self):
        name = f"tlcoord-test-{secrets.token_hex(4)}"
        run("ip", "netns", "add", name)
        self._sandbox.callback(run, "ip", "netns", "delete", name)
        run("ip", "-netns", name, "link", "set", "lo", "up")
        return name, ["nsenter", f"--net=/run/netns/{name}"]

    def add_host(self):
        """Returns its address and its prefix."""
        self._hosts += 1
        address, port = f"10.77.0.{self._hosts}", f"port{self._hosts}"
        name, host = self._namespace()
        run(*self.switch, "ip", "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", name)
        run(*self.switch, "ip", "link", "set", port, "master", "bridge0", "up")
        run(*host, "ip", "address", "add", f"{address}/16", "dev", "eth0")
        run(*host, "ip", "link", "set", "eth0", "up")
        return address, host


class SandboxTest(unittest.TestCase):
    """Gives a class and each of its tests a sandbox, and shows the logs of a test that fails."""

    @classmethod
    def setUpClass(cls):
        cls.class_sandbox = cls.enterClassContext(Sandbox())

    def run(self, result):
        problems = len(result.failures) + len(result.errors)
        with Sandbox() as self.sandbox:
            super().run(result)
            if len(result.failures) + len(result.errors) > problems:
                for log in sorted(self.sandbox.folder.glob("*.log")):
                    print(f"\n--- {log.name}\n{self.sandbox.log(log.stem)[-4000:]}")
        return result
