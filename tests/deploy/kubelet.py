"""Stands in for the kubelet: runs a Pod from the API server in namespaces, as its spec says.

It honours images, commands, variables, users, capabilities, volumes and probes, but not resources or seccomp.
A Service becomes a second address of its one pod.
"""

import base64
import os
import re
import signal
import time

from sandbox import Container, confine, run, wait_for


def node_of(pod):
    """A DaemonSet's controller pins each pod to its node. Others may go anywhere."""
    if "affinity" not in pod["spec"]:
        return "any"
    (term,) = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    return term["matchFields"][0]["values"][0]


def port_of(pod, port):
    (container,) = pod["spec"]["containers"]
    return {entry["name"]: entry["containerPort"] for entry in container["ports"]}.get(port, port)


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


class Kubelet:
    def __init__(self, sandbox, network, api, images):
        self.sandbox, self.network, self.api, self.images = sandbox, network, api, images
        self.claims = {}

    def start(self, pod):
        return Pod(self, pod)

    def make_volume(self, volume, group):
        """Returns a folder that fsGroup has been applied to, or None for memory."""
        if volume.get("emptyDir", {}).get("medium") == "Memory":
            return None
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            self.api.get("persistentvolumeclaim", claim)
            folder = self.claims.setdefault(claim, self.sandbox.new_folder(0o2775))
        elif "secret" in volume:
            folder = self.sandbox.new_folder()
            self._write_secret(volume["secret"], folder, group)
        else:
            assert "emptyDir" in volume, volume
            folder = self.sandbox.new_folder(0o2777)
        os.chown(folder, 0, group)
        return folder

    def _write_secret(self, source, folder, group):
        (folder / "..version").mkdir()
        (folder / "..data").symlink_to("..version")
        for name, content in self.api.get("secret", source["secretName"])["data"].items():
            file = folder / "..version" / name
            file.write_bytes(base64.b64decode(content))
            file.chmod(source["defaultMode"] | 0o440)
            os.chown(file, 0, group)
            (folder / name).symlink_to(f"..data/{name}")


class Pod:
    def __init__(self, kubelet, pod):
        self._kubelet, self._spec, self.name = kubelet, pod["spec"], pod["metadata"]["name"]
        self._pod, self._hosts = pod, "127.0.0.1 localhost\n"
        self.address, self._host = kubelet.network.add_host()
        self._join_services()
        group = self._spec["securityContext"]["fsGroup"]
        self._volumes = {volume["name"]: kubelet.make_volume(volume, group) for volume in self._spec["volumes"]}
        for container in self._spec.get("initContainers", []):
            confinement, command = self._prepare(container)
            run(*confinement, *command)
        (self._main,) = self._spec["containers"]
        self.container = Container(kubelet.sandbox, self.name, *self._prepare(self._main))
        wait_for(f"{self.name} to start", lambda: self.passes("startupProbe"))

    def _join_services(self):
        for service in self._kubelet.api.get("services"):
            spec, metadata = service["spec"], service["metadata"]
            self._hosts += f"{spec['clusterIP']} {metadata['name']}.{metadata['namespace']}.svc\n"
            if selects(spec["selector"], self._pod):
                assert all(port_of(self._pod, port["targetPort"]) == port["port"] for port in spec["ports"]), spec
                # One hardware address, so that peers' ARP caches hold for the next pod.
                run(*self._host, "ip", "link", "set", "eth0", "address", "02:00:00:00:00:01")
                run(*self._host, "ip", "address", "add", f"{spec['clusterIP']}/16", "dev", "eth0")

    def _prepare(self, container):
        image = self._kubelet.images[container["image"]]
        root, _ = self._kubelet.sandbox.copy_on_write(image.root)
        (root / "etc/hosts").write_text(self._hosts)
        fields = {"spec.nodeName": node_of(self._pod), "status.podIP": self.address}
        variables = {
            entry["name"]: entry["value"] if "value" in entry else fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            for entry in container.get("env", [])
        }
        words = container["command"] + container.get("args", [])
        words = [re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), word) for word in words]

        confinement = [*self._host, *confine(root), "--hostname", self.name]
        for mount in container["volumeMounts"]:
            folder, bind = self._volumes[mount["name"]], "--ro-bind" if mount.get("readOnly") else "--bind"
            (root / mount["mountPath"][1:]).mkdir(parents=True, exist_ok=True)
            confinement += [*([bind, folder] if folder else ["--perms", "1777", "--tmpfs"]), mount["mountPath"]]
        security = self._spec["securityContext"] | container["securityContext"]
        if security.get("readOnlyRootFilesystem"):
            confinement += ["--remount-ro", "/"]
        home = run("chroot", root, "getent", "passwd", security["runAsUser"]).split(":")[5]
        for name, value in ({"HOME": home} | image.environment | variables).items():
            confinement += ["--setenv", name, value]

        assert security["capabilities"]["drop"] == ["ALL"], security
        kept = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", []))
        user = [
            f"--reuid={security['runAsUser']}",
            f"--regid={security['runAsGroup']}",
            f"--groups={security['fsGroup']}",
        ]
        limits = ["--inh-caps=-all", f"--bounding-set=-all{kept}", "--pdeathsig=KILL"]
        self._as_pod = ["setpriv", *user, *limits, "env", *map("=".join, (image.environment | variables).items())]
        return confinement, ["setpriv", *user, *limits, *words]

    def exec(self, *command, **options):
        """As `kubectl exec`."""
        return self.container.run(*self._as_pod, *command, **options)

    def passes(self, probe):
        assert self.container.process.poll() is None, f"{self.name} has ended"
        probe = self._main[probe]
        scheme = probe["httpGet"]["scheme"].lower()
        url = f"{scheme}://{self.address}:{port_of(self._pod, probe['httpGet']['port'])}{probe['httpGet']['path']}"
        curl = ["curl", "-k", "--noproxy", "*", "--max-time", probe["timeoutSeconds"], "-o/dev/null", "-w%{http_code}"]
        return 200 <= int(run(*self._kubelet.network.switch, *curl, url, status=None)) < 400

    def begin_termination(self):
        os.kill(self.container.pid, signal.SIGTERM)

    def terminate(self):
        """Returns the exit status, which must come within the grace period."""
        start = time.monotonic()
        status = self.container.stop(signal.SIGTERM)
        assert time.monotonic() - start < self._spec["terminationGracePeriodSeconds"]
        run(*self._host, "ip", "link", "delete", "eth0")
        return status
