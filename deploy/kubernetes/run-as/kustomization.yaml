# Keeps the worker's token and state from ranks: the daemon becomes root, and ranks stay the image's user tlworker.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The test refuses a list of components that has rdma first, since this one would undo part of it.
  - target: {kind: Namespace}
    patch: |
      - {op: test, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: restricted}
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: baseline}
  - target: {kind: DaemonSet}
    patch: |
      - {op: replace, path: /spec/template/spec/securityContext/runAsNonRoot, value: false}
      - {op: replace, path: /spec/template/spec/securityContext/runAsUser, value: 0}
      - {op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add, value: [KILL, SETGID, SETUID]}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --run-as=tlworker}
  # fsGroup opens every volume to the ranks' group, so the worker's two move to where only root can enter.
  - target: {kind: DaemonSet}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: tlworker
                env:
                  - {name: TLWORKER_DIR, value: /root}
                  - {name: TLWORKER_UID, value: "0"}
  - target: {kind: DaemonSet}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/0/name, value: config}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/0/mountPath, value: /root/config}
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/1/name, value: state}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/1/mountPath, value: /root/state}
