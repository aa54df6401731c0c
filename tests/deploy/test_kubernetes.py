"""Follows docs/deploy.md against a real API server, and runs the pods that its controllers make."""

import functools
import json
import shutil
from unittest import mock

from control_plane import ControlPlane
from images import ImageStore
from jobs import Client, check_orderly_stop, logged_steps, on_two_nodes, settings, wait_for_step
from kubelet import Kubelet, node_of, port_of, selects
from sandbox import CAPABILITIES, REPOSITORY, Network, SandboxTest, confine, run, wait_for

TLCOORD = REPOSITORY / "build/bin/tlcoord"
EXAMPLES = "/opt/tlcoord/share/tlcoord/examples"
CAP_IPC_LOCK = 14
USERS_IMAGE = """
FROM debian
RUN useradd --uid 1000 someone && mkdir -p /opt/conda/bin && ln -s /bin/echo /opt/conda/bin/python
ENV PATH=/opt/conda/bin:${PATH}
USER someone
"""


class Kubernetes(SandboxTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        store = ImageStore(cls.class_sandbox)
        store.build("tlcoord", "deploy/container/Dockerfile", "build/packages", BASE="debian")
        context = cls.class_sandbox.new_folder()
        (context / "Dockerfile").write_text(USERS_IMAGE)
        store.build("users", context / "Dockerfile", context)
        store.build("users-worker", "deploy/container/pytorch.Dockerfile", "deploy/container", BASE="users")
        cls.images = {tag: store.unpack(tag) for tag in ("tlcoord", "users-worker")}

    def setUp(self):
        self.network = Network(self.sandbox)
        self.api = ControlPlane(self.sandbox, self.network)
        self.kubelet = Kubelet(self.sandbox, self.network, self.api, self.images)
        for name in ("cpu-a", "cpu-b"):
            self.api.add_node(name, {"tlcoord/worker": "cpu"})
        taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
        self.api.add_node("gpu-a", {"tlcoord/worker": "gpu"}, [taint])
        self.api.add_node("unlabelled", {})

    def apply(self, overlay, worker_image="tlcoord", components=()):
        folder = self.sandbox.new_folder()
        shutil.copytree(REPOSITORY / "deploy/kubernetes", folder / "kubernetes")
        kustomization = {
            "resources": [f"kubernetes/{overlay}"],
            "components": [f"kubernetes/{name}" for name in components],
            "images": [{"name": "tlworker", "newName": worker_image}],
        }
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
        self.api.kubectl("apply", "--kustomize", folder, "--validate=strict", "--warnings-as-errors")

    def make_secrets(self):
        folder = self.sandbox.new_folder()
        run(TLCOORD, "init", "--state-dir", folder, "--address", "tlcoord.tlcoord.svc:7420")
        for name, file in {"tlcoord-credentials": "credentials.json", "tlworker-config": "worker.yaml"}.items():
            self.api.kubectl("create", "secret", "generic", name, "--from-file", folder / file)
        return folder

    def pods(self, *nodes):
        """By node, once the controllers have made just these."""

        def made():
            pods = {node_of(pod): pod for pod in self.api.get("pods")}
            return pods.keys() == {"any", *nodes} and pods

        return wait_for(f"pods on {nodes}", made)

    def start_coordinator(self, pod):
        self.coordinator = self.kubelet.start(pod)
        wait_for("a ready coordinator", lambda: self.coordinator.passes("readinessProbe"))
        return Client(lambda *arguments: self.coordinator.exec("tlcoord", *arguments))

    def train(self, client):
        job = client.run("submit", f"{EXAMPLES}/quickstart.yaml", *on_two_nodes(10**6, "/data/run")).strip()
        return job, self.kubelet.claims["tlcoord-data"] / "run"

    def check_replacing(self, worker, pod, client, job, output):
        def stop():
            self.assertEqual(worker.terminate(), 0)

        return check_orderly_stop(self, client, job, output, stop, lambda: self.kubelet.start(pod))

    def test_cluster_trains_through_the_replacement_of_each_pod(self):
        self.apply("cpu")
        credentials = self.make_secrets()
        pods = self.pods("cpu-a", "cpu-b")
        workers = {node: self.kubelet.start(pods[node]) for node in ("cpu-a", "cpu-b")}
        self.assertTrue(workers["cpu-a"].passes("livenessProbe"))
        self.assertFalse(workers["cpu-a"].passes("readinessProbe"))

        client = self.start_coordinator(pods["any"])
        self.assertTrue(self.coordinator.passes("livenessProbe"))
        for worker in workers.values():
            wait_for("a ready worker", lambda worker=worker: worker.passes("readinessProbe"))
            self.assertEqual(worker.exec("cat", "/proc/1/comm"), "tlworker\n")
        addresses = {node["name"]: node["address"] for node in client.json("nodes")}
        self.assertEqual(addresses, {node: worker.address for node, worker in workers.items()})

        # As through kubectl port-forward.
        config = credentials / "client.yaml"
        config.write_text(config.read_text().replace("tlcoord.tlcoord.svc", self.coordinator.address))
        flags = ["--config", config, "--wait", *settings(resources__ranks_per_node=1, output="/data/links")]
        run(*self.network.switch, TLCOORD, "submit", REPOSITORY / "examples/collectives.yaml", *flags)

        job, output = self.train(client)
        workers["cpu-b"] = self.check_replacing(workers["cpu-b"], pods["cpu-b"], client, job, output)

        tokens = ["--state-dir", "/var/lib/tlcoord"]
        client.run("token", "create", "newcomer", *tokens)
        self.assertEqual(self.coordinator.terminate(), 0)
        client = self.start_coordinator(pods["any"])
        self.assertIn("newcomer", client.run("token", "list", *tokens))
        step = logged_steps(output)[-1] + 5
        wait_for_step(output, step)
        wait_for("the job to be adopted", lambda: client.json("status", job)["step"] >= step)
        self.assertEqual(client.json("status", job)["attempt"], 1)

        # As a new image does. The new pods' volumes hold nothing of the old workers'.
        self.assertEqual(self.coordinator.terminate(), 0)
        for worker in workers.values():
            worker.begin_termination()
        for worker in workers.values():
            wait_for("the save", lambda worker=worker: "attempt 1 ended with" in self.sandbox.log(worker.name))
        client = self.start_coordinator(pods["any"])
        for node, worker in workers.items():
            self.assertEqual(worker.terminate(), 0)
            self.kubelet.start(pods[node])
        wait_for_step(output, logged_steps(output)[-1] + 5)
        status = client.json("status", job)
        self.assertEqual((status["attempt"], status["restarts"], status["failures"]), (2, 0, []))
        for name in (self.coordinator.name, workers["cpu-a"].name):
            for line in self.sandbox.log(name).splitlines():
                self.assertIsInstance(json.loads(line), dict)

    def test_own_image_whose_ranks_cannot_read_the_token(self):
        self.apply("cpu", "users-worker")
        self.make_secrets()
        pods = self.pods("cpu-a", "cpu-b")
        client = self.start_coordinator(pods["any"])
        workers = {node: self.kubelet.start(pods[node]) for node in ("cpu-a", "cpu-b")}
        client.wait_for_nodes(*workers)
        script = """
            id -un; python "the image's own"
            test -r /root/config/worker.yaml || test -x /root/state || echo closed
            touch ~/cache /data/output /dev/shm/segment && echo writes"""
        said = client.shell(f"{EXAMPLES}/command.yaml", script)
        self.assertEqual(said, ["tlworker", "the image's own", "closed", "writes"])
        self.check_replacing(workers["cpu-b"], pods["cpu-b"], client, *self.train(client))

    def test_gpu_workers_run_beside_cpu_workers(self):
        self.apply("gpu")
        self.make_secrets()
        pods = self.pods("gpu-a")
        self.assertEqual(pods["gpu-a"]["spec"]["containers"][0]["resources"]["limits"], {"nvidia.com/gpu": "8"})
        client = self.start_coordinator(pods["any"])
        self.kubelet.start(pods["gpu-a"])
        client.wait_for_nodes("gpu-a")
        self.apply("cpu")
        self.assertEqual(
            self.pods("cpu-a", "cpu-b", "gpu-a")["gpu-a"]["metadata"]["uid"], pods["gpu-a"]["metadata"]["uid"]
        )

    def test_rdma_is_admitted_for_gpu_workers_only(self):
        self.apply("gpu", components=["rdma"])
        self.apply("cpu", components=["rdma"])
        pods = self.pods("cpu-a", "cpu-b", "gpu-a")
        (on_gpu,), (on_cpu,) = (pods[node]["spec"]["containers"] for node in ("gpu-a", "cpu-a"))
        self.assertEqual(on_gpu["resources"]["limits"], {"nvidia.com/gpu": "8", "rdma/rdma_shared_device_a": "1"})
        self.assertIn("IPC_LOCK", on_gpu["securityContext"]["capabilities"]["add"])
        self.assertEqual(on_cpu["resources"]["limits"].keys(), {"cpu", "memory"})
        self.assertEqual(on_cpu["securityContext"]["capabilities"]["add"], ["KILL", "SETGID", "SETUID"])

    def test_the_coordinator_leaves_a_dead_node_with_its_volume(self):
        self.apply("cpu")
        pod = self.pods("cpu-a", "cpu-b")["any"]
        self.assertEqual([each["tolerationSeconds"] for each in pod["spec"]["tolerations"]], [30, 30])
        # As after an eviction from a dead node, it stays Terminating, since no kubelet confirms its end.
        name = pod["metadata"]["name"]
        self.api.kubectl("patch", "pod", name, "--patch", '{"metadata": {"finalizers": ["tlcoord/dead-node"]}}')
        self.api.kubectl("delete", "pod", name, "--wait=false")

        def replacements():
            return [
                each for each in self.api.get("pods") if node_of(each) == "any" and each["metadata"]["name"] != name
            ]

        (replacement,) = wait_for("a new coordinator", replacements)
        self.assertIn(
            {"claimName": "state-tlcoord-0"}, [v.get("persistentVolumeClaim") for v in replacement["spec"]["volumes"]]
        )
        self.assertEqual(
            self.api.get("persistentvolumeclaim", "state-tlcoord-0")["spec"]["accessModes"], ["ReadWriteOnce"]
        )

    def test_rdma_lets_ranks_lock_memory(self):
        self.apply("gpu", components=["rdma"])
        self.make_secrets()
        pods = self.pods("gpu-a")
        client = self.start_coordinator(pods["any"])
        with mock.patch("kubelet.confine", functools.partial(confine, capabilities=[*CAPABILITIES, "IPC_LOCK"])):
            worker = self.kubelet.start(pods["gpu-a"])
        client.wait_for_nodes("gpu-a")
        self.assertEqual(worker.exec("cat", "/proc/1/comm"), "tlworker\n")
        script = """
            id -un; echo ~
            sed -n 's/^Cap\\(Prm\\|Eff\\):\\s*//p' /proc/self/status
            test -r /root/config/worker.yaml && echo readable || echo closed"""
        only_ipc_lock = f"{1 << CAP_IPC_LOCK:016x}"
        said = client.shell(f"{EXAMPLES}/command.yaml", script)
        self.assertEqual(said, ["tlworker", "/home/tlworker", only_ipc_lock, only_ipc_lock, "closed"])

    # Nothing enforces them here, so this reads them as a network plug-in would.
    def test_policies_open_workers_only_to_workers_and_the_coordinator(self):
        self.apply("cpu")
        self.apply("gpu")
        pods = self.pods("cpu-a", "cpu-b", "gpu-a")
        policies = [policy["spec"] for policy in self.api.get("networkpolicies")]

        def allows(source, target, port):
            own = [spec for spec in policies if selects(spec["podSelector"]["matchLabels"], pods[target])]
            return not own or any(
                any(
                    selects(peer["podSelector"].get("matchLabels", {}), pods[source])
                    for peer in rule["from"]
                    if "podSelector" in peer
                )
                and ("ports" not in rule or port in [port_of(pods[target], entry["port"]) for entry in rule["ports"]])
                for spec in own
                for rule in spec["ingress"]
            )

        self.assertTrue(allows("cpu-a", "cpu-b", 41234))
        self.assertTrue(allows("gpu-a", "cpu-b", 23456))
        self.assertTrue(allows("gpu-a", "any", 7420))
        self.assertFalse(allows("gpu-a", "any", 41234))
        self.assertTrue(allows("any", "gpu-a", 41234))
        pods["other"] = {"metadata": {"labels": {"app.kubernetes.io/name": "other"}}}
        self.assertFalse(allows("other", "gpu-a", 41234))
