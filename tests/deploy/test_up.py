"""From `pip install` to a job on two nodes, with a laptop and three hosts that have only sshd."""

import json
import shutil
import time

from sandbox import CAPABILITIES, Container, Network, SandboxTest, confine, package, python_wheels, run, wait_for

AS_USER = ["setpriv", "--reuid=user", "--regid=user", "--clear-groups", "env", "--chdir=/home/user", "HOME=/home/user"]
JOB = {
    "command": ["sh", "hello.sh"],
    "upload": True,
    "resources": {"world_size": 2, "ranks_per_node": 1},
}


class Up(SandboxTest):
    def make_machines(self):
        """Returns the hosts' addresses, the laptop's root folder, and the start of a command on the laptop."""
        network = Network(self.sandbox)
        keys = self.sandbox.new_folder()
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / "id_ed25519")
        (keys / "id_ed25519.pub").rename(keys / "authorized_keys")
        (keys / "config").write_text("StrictHostKeyChecking accept-new\n")

        def machine(layers):
            root, _ = self.sandbox.copy_on_write(*layers)
            run("chroot", root, "useradd", "--create-home", "--password", "*", "user")
            shutil.copytree(keys, root / "home/user/.ssh")
            run("chroot", root, "chown", "-R", "user:user", "/home/user")
            return root

        addresses = []
        server = self.sandbox.debian_with("openssh-server")
        for number in range(3):
            root = machine(server)
            (root / "run/sshd").mkdir(exist_ok=True)
            address, host = network.add_host()
            confinement = [*host, *confine(root, [*CAPABILITIES, "NET_BIND_SERVICE"])]
            Container(self.sandbox, f"sshd-{number}", confinement, ["/usr/sbin/sshd", "-D", "-e", "-o", "UsePAM=no"])
            wait_for("sshd", lambda number=number: "listening" in self.sandbox.log(f"sshd-{number}"))
            addresses.append(address)

        root = machine(self.sandbox.debian_with("python3-venv", "openssh-client", "git"))
        return addresses, root, [*network.switch, *confine(root), *AS_USER]

    def test_three_commands_reach_a_finished_job(self):
        addresses, root, laptop = self.make_machines()
        shutil.copytree(python_wheels(), root / "wheels")
        shutil.copy(package("*.whl"), root / "wheels")
        run(*laptop, "python3", "-m", "venv", "venv")
        project = root / "home/user/project"
        project.mkdir()
        (project / "job.yaml").write_text(json.dumps(JOB))
        (project / "hello.sh").write_text('echo "rank $RANK is $(id -un)"\n')

        times = [time.monotonic()]
        for command in (
            ["venv/bin/pip", "install", "--no-index", "--find-links=/wheels", "tlcoord"],
            ["venv/bin/tlcoord", "up", *addresses],
            ["venv/bin/tlcoord", "submit", "project/job.yaml", "--wait"],
        ):
            run(*laptop, *command)
            times.append(time.monotonic())
        print("pip install, up and submit took", [f"{b - a:.1f} s" for a, b in zip(times, times[1:], strict=False)])
        self.assertIn("rank 1 is user", run(*laptop, "venv/bin/tlcoord", "logs", "job-1"))
        run(*laptop, "venv/bin/tlcoord", "down")
