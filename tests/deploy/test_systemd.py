"""Follows docs/deploy.md on two Debian systems, each booted by a real systemd in namespaces."""

import json
import os
import secrets
import shutil
from pathlib import Path

from jobs import Client, check_orderly_stop, on_two_nodes, settings
from sandbox import CAPABILITIES, Container, Network, SandboxTest, confine, package, run, wait_for

EXAMPLES = "/usr/share/tlcoord/examples"
CAN_READ_TOKEN = "if cat /etc/tlcoord/worker.yaml >/dev/null 2>&1; then echo yes; else echo no; fi"


def new_cgroup(sandbox):
    top = next(path for path in map(Path, ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]) if path.exists())
    cgroup = top / f"tlcoord-test-{secrets.token_hex(4)}"
    cgroup.mkdir()

    def remove():
        wait_for("an empty cgroup", lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)

    sandbox.callback(remove)
    return cgroup


class Machine(Container):
    def __init__(self, sandbox, name, layers, network, shared):
        self.root, _ = sandbox.copy_on_write(*layers)
        self.address, host = network.add_host()
        (self.root / "etc/hostname").write_text(name)
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        cgroup = new_cgroup(sandbox)
        confinement = [
            *["sh", "-c", 'echo 0 > "$0/cgroup.procs" && exec "$@"', cgroup, *host],
            *confine(self.root, [*CAPABILITIES, "SYS_ADMIN", "SYS_PTRACE", "DAC_READ_SEARCH"]),
            *["--unshare-cgroup", "--bind", cgroup, "/sys/fs/cgroup"],
            *["--tmpfs", "/run", "--bind", shared, "/home/team"],
            *["--dev-bind", "/dev/zero", "/dev/nvidia0", "--setenv", "container", "bwrap"],
        ]
        super().__init__(sandbox, name, confinement, ["/lib/systemd/systemd"])
        wait_for(
            f"{name} to boot",
            lambda: self.run("systemctl", "is-active", "multi-user.target", status=None) == "active\n",
        )
        journal = ["journalctl", "--follow", "--unit=tlcoord", "--unit=tlworker"]
        sandbox.start(f"{name}-journal", "nsenter", "--target", self.pid, "--all", "--root", *journal)

    def show(self, unit, name):
        return self.run("systemctl", "show", "--value", "--property", name, unit).strip()


class Systemd(SandboxTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.layers = cls.class_sandbox.debian_with("systemd", package("*.deb"))

    def setUp(self):
        network = Network(self.sandbox)
        self.shared = self.sandbox.new_folder(0o777)
        self.head, self.node = (
            Machine(self.sandbox, name, self.layers, network, self.shared) for name in ("head", "node")
        )

        init = ["tlcoord", "init", "--state-dir", "/var/lib/tlcoord", "--address", f"{self.head.address}:7420"]
        self.head.run("runuser", "-u", "tlcoord", "--", *init)
        self.head.run("systemctl", "enable", "--now", "tlcoord")
        for machine in (self.head, self.node):
            shutil.copy(self.head.root / "var/lib/tlcoord/worker.yaml", machine.root / "root")
            machine.run("install", "-m", "640", "-g", "tlworker-token", "/root/worker.yaml", "/etc/tlcoord/")
            machine.run("systemctl", "enable", "--now", "tlworker")
        config = ["--config", "/var/lib/tlcoord/client.yaml"]
        self.client = Client(lambda *arguments: self.head.run("tlcoord", *arguments, *config))
        self.client.wait_for_nodes("head", "node")

    def shell_on_node(self, script):
        self.client.run("drain", "head")
        output = self.client.shell(f"{EXAMPLES}/command.yaml", script)
        self.client.run("undrain", "head")
        return output

    def check_stop_and_start(self):
        job = self.client.run("submit", f"{EXAMPLES}/quickstart.yaml", *on_two_nodes(10**6, "/home/team/run")).strip()

        def stop():
            self.node.run("systemctl", "stop", "tlworker")
            self.assertEqual(self.node.show("tlworker", "Result"), "success")

        check_orderly_stop(
            self, self.client, job, self.shared / "run", stop, lambda: self.node.run("systemctl", "start", "tlworker")
        )

    def test_links_work_and_a_stopping_worker_saves(self):
        flags = settings(resources__ranks_per_node=1, output="/home/team/links")
        self.client.run("submit", f"{EXAMPLES}/collectives.yaml", "--wait", *flags)
        self.check_stop_and_start()

    def test_what_a_rank_may_do(self):
        script = f"""
            id -un; {CAN_READ_TOKEN}
            head -c 1 /dev/nvidia0 | wc -c
            touch "$HOME/cache" /home/team/output /tmp/output && echo writes
            grep -c 'tlworker.service/tlcoord-' /proc/self/cgroup
            grep -c 'Cap\\(Prm\\|Eff\\):.0*$' /proc/self/status
            test -x /var/lib/tlworker || echo closed
            awk '$5 == "/etc" {{print substr($6, 1, 2)}}' /proc/self/mountinfo"""
        self.assertEqual(self.shell_on_node(script), ["tlworker", "no", "1", "writes", "1", "2", "closed", "ro"])
        self.assertTrue((self.node.root / "tmp/output").exists())
        # A namespace cannot show the effect of these.
        for name, value in {"OOMPolicy": "continue", "LimitMEMLOCK": "infinity", "DeviceAllow": ""}.items():
            self.assertEqual(self.node.show("tlworker", name), value)

    def test_flags_come_from_etc_default(self):
        (self.node.root / "etc/default/tlworker").write_text('TLWORKER_FLAGS="--name other --cpu-slots 7"\n')
        self.node.run("systemctl", "restart", "tlworker")
        self.client.wait_for_nodes("head", "other")
        self.assertIn(7, [node["cpu_slots"] for node in self.client.json("nodes")])

        (self.head.root / "etc/default/tlcoord").write_text('TLCOORD_FLAGS="--retention never"\n')
        self.head.run("systemctl", "restart", "tlcoord", status=1)

    def test_watchdog_replaces_only_a_hung_daemon(self):
        for unit in ("tlcoord", "tlworker"):
            self.assertNotIn(self.head.show(unit, "WatchdogUSec"), ("0", "infinity"))
            drop_in = self.head.root / f"etc/systemd/system/{unit}.service.d/quick.conf"
            drop_in.parent.mkdir()
            drop_in.write_text("[Service]\nWatchdogSec=4s\nRestartSec=0\nLimitCORE=0\n")
        self.head.run("systemctl", "daemon-reload")
        self.head.run("systemctl", "restart", "tlcoord", "tlworker")
        # Each outlives the deadline while the other one hangs.
        for unit in ("tlcoord", "tlworker"):
            self.head.run("systemctl", "kill", "--kill-whom=main", "--signal=STOP", unit)
            wait_for(f"a new {unit}", lambda unit=unit: self.head.show(unit, "NRestarts") != "0")
            wait_for(f"{unit} to be ready", lambda unit=unit: self.head.show(unit, "ActiveState") == "active")
        self.assertEqual([self.head.show(unit, "NRestarts") for unit in ("tlcoord", "tlworker")], ["1", "1"])
        self.client.wait_for_nodes("head", "node")

    def test_upgrade_restarts_after_a_running_program_and_removal_stops(self):
        before = self.node.show("tlworker", "MainPID")
        script = "echo start >> starts; until test -e go; do sleep 0.1; done"
        flags = settings(command=json.dumps(["sh", "-c", script]), workdir="/home/team", output="/home/team/out")
        flags += settings(resources__nodes="[node]", resources__world_size=1, fault_tolerance__max_restarts=0)
        job = self.client.run("submit", f"{EXAMPLES}/command.yaml", *flags).strip()
        wait_for("the program", (self.shared / "starts").exists)
        shutil.copy(package("*.deb"), self.node.root / "root/tlcoord.deb")
        self.node.run("dpkg", "--install", "/root/tlcoord.deb")
        wait_for("a draining node", lambda: "draining" in [node["state"] for node in self.client.json("nodes")])
        self.assertEqual(self.node.show("tlworker", "MainPID"), before)
        (self.shared / "go").touch()
        self.client.run("wait", job)
        self.assertEqual((self.shared / "starts").read_text(), "start\n")
        wait_for("a new worker", lambda: self.node.show("tlworker", "MainPID") not in (before, "0"))
        self.assertEqual(self.node.show("tlcoord", "ActiveState"), "inactive")
        self.node.run("dpkg", "--remove", "tlcoord")
        self.client.wait_for_nodes("head")
        self.assertEqual(run("find", self.node.root / "etc/systemd", "-name", "tlworker*"), "")
