"""Each way to install runs a shipped example, away from the checkout and as an ordinary user."""

import gzip
import os
import re
import shutil

from jobs import logged_steps
from sandbox import REPOSITORY, SandboxTest, bare_debian, confine, package, python_wheels, run

NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
FIND_PROGRAM = "from tlcoord._programs import find_program; print(find_program('tlrank'))"
NVIDIA = re.compile("cuda|cublas|cudnn|nccl|nvrtc|nvidia")


class Packages(SandboxTest):
    def train_in(self, root, prefix, *environment):
        inside = [*confine(root), "--unshare-net", "--chdir", "/tmp", *NOBODY, "env", *environment]
        run(*inside, "cp", f"{prefix}/share/tlcoord/examples/quickstart.yaml", ".")
        run(*inside, f"{prefix}/bin/tlcoord", "run", "quickstart.yaml", "--workers", "2", "--set", "train.steps=20")
        self.assertEqual(logged_steps(root / "tmp/runs/quickstart"), list(range(1, 21)))
        said = run(*inside, f"{prefix}/bin/tlcoord", "run", f"{prefix}/share/tlcoord/examples/command.yaml")
        self.assertIn("rank 3 of 4", said)

    def unpack_tarball(self, prefix):
        root, _ = self.sandbox.copy_on_write(bare_debian())
        (root / prefix[1:]).mkdir(parents=True)
        run("tar", "-xf", package("*.tar.gz"), "--strip-components=1", "-C", root / prefix[1:])
        return root

    def test_deb_brings_what_it_needs_and_nothing_of_nvidia(self):
        self.assertNotRegex(run("dpkg-deb", "--field", package("*.deb"), "Depends", "Recommends"), NVIDIA)
        root, _ = self.sandbox.copy_on_write(*self.sandbox.debian_with(package("*.deb")))
        self.train_in(root, "/usr")
        if (REPOSITORY / "build/lib/libtlcoord_cuda.so").exists():
            for name in re.findall(r"(\S+) => not found", run(*confine(root), "ldd", "/usr/lib/libtlcoord_cuda.so")):
                self.assertRegex(name, NVIDIA)

        self.assertEqual(run(*confine(root), "dpkg", "--verify", "tlcoord"), "")
        for path in ["share/bash-completion/completions/tlcoord", "share/zsh/vendor-completions/_tlcoord"]:
            self.assertTrue((root / "usr" / path).is_file(), path)
        self.assertEqual(run(*confine(root), "stat", "-c", "%U %a", "/var/lib/tlcoord"), "tlcoord 700\n")
        run(*confine(root), "dpkg", "--purge", "tlcoord")
        self.assertEqual([*root.glob("usr/**/*tlcoord*"), *root.glob("etc/default/tl*")], [])

    def test_tarball_runs_anywhere_on_a_bare_system(self):
        prefix = "/opt/some where"
        root = self.unpack_tarball(prefix)
        # As in a Conda environment, whose libraries have our libraries' names.
        (root / "conda").mkdir()
        for library in (root / prefix[1:]).glob("lib/tlcoord/libprotobuf*"):
            (root / "conda" / library.name).write_text("another build")
        self.assertTrue(any((root / "conda").iterdir()))
        self.train_in(root, prefix, "LD_LIBRARY_PATH=/conda")

    def check_reads_gzip(self, root, tlcoord, status=0):
        """That needs pyarrow."""
        (root / "tmp/a.txt.gz").write_bytes(gzip.compress(b"text"))
        command = [tlcoord, "tokenize", "/tmp/a.txt.gz", "--tokenizer", "bytes", "--output", "/tmp/a.tokens"]
        run(*confine(root), "--unshare-net", *NOBODY, *command, status=status)

    def test_one_command_gives_the_deb_its_python_libraries(self):
        root, _ = self.sandbox.copy_on_write(*self.sandbox.debian_with(package("*.deb"), "python3-venv"))
        self.check_reads_gzip(root, "/usr/bin/tlcoord", status=2)
        shutil.copytree(python_wheels(), root / "wheels")
        run(*confine(root), "--unshare-net", "/usr/share/tlcoord/setup-python", "--no-index", "--find-links=/wheels")
        self.check_reads_gzip(root, "/usr/bin/tlcoord")
        run(*confine(root), "dpkg", "--purge", "tlcoord")
        self.assertEqual(list(root.glob("usr/**/*tlcoord*")), [])

    def test_tarball_prefers_the_infiniband_library_of_the_node(self):
        root = self.unpack_tarball("/opt/tlcoord")
        system = f"usr/lib/{os.uname().machine}-linux-gnu"
        shutil.copytree(root / "opt/tlcoord/lib/tlcoord/fallback", root / system, dirs_exist_ok=True)
        self.assertIn(f"=> /{system}/libibverbs.so", run(*confine(root), "ldd", "/opt/tlcoord/bin/tlrank"))

    def check_python_package(self, inside, venv):
        script = "import os, tlcoord; print('rank', os.environ['RANK'], tlcoord.Client.__name__)"
        launch = [f"{venv}/bin/tlcoord", "launch", "--nproc-per-node=2", "--no-python", f"{venv}/bin/python", "-c"]
        self.assertIn("rank 1 Client", run(*inside, *launch, script))
        self.assertIn("tlworker", run(*inside, f"{venv}/bin/tlworker", "--version"))
        self.assertIn("_tree", run(*inside, f"{venv}/bin/python", "-c", FIND_PROGRAM))

    def test_wheel_needs_no_root_and_no_compiler(self):
        root, _ = self.sandbox.copy_on_write(*self.sandbox.debian_with("python3-venv"))
        wheel = shutil.copy(package("*.whl"), root / "tmp")
        inside = [*confine(root), "--unshare-net", "--chdir", "/tmp", *NOBODY]
        run(*inside, "python3", "-m", "venv", "venv")
        shutil.copytree(python_wheels(), root / "wheels")
        run(*inside, "venv/bin/pip", "install", "--no-index", "--find-links=/wheels", os.path.basename(wheel))
        self.check_reads_gzip(root, "/tmp/venv/bin/tlcoord")
        self.check_python_package(inside, "/tmp/venv")
        [tree] = root.glob("tmp/venv/lib/*/site-packages/tlcoord/_tree")
        self.train_in(root, f"/{tree.relative_to(root)}")

    def test_pip_installs_from_a_git_url(self):
        venv = self.sandbox.new_folder()
        run("python3", "-m", "venv", venv)
        run(venv / "bin/pip", "install", f"git+{REPOSITORY.as_uri()}", timeout=3600)
        self.check_python_package([], venv)

    def test_clone_builds_and_installs(self):
        clone, prefix, elsewhere = (self.sandbox.new_folder() for _ in range(3))
        run("git", "clone", REPOSITORY.as_uri(), clone)
        run(clone / "scripts/build", timeout=3600)
        example = shutil.copy(clone / "examples/quickstart.yaml", elsewhere)
        run(clone / "build/bin/tlcoord", "run", example, "--set", "train.steps=10", cwd=elsewhere)
        run("cmake", "--install", clone / "build", "--prefix", prefix)
        shutil.rmtree(clone)
        run(prefix / "bin/tlcoord", "run", example, "--set", "train.steps=20", cwd=elsewhere)
        self.assertEqual(logged_steps(elsewhere / "runs/quickstart"), list(range(1, 21)))
