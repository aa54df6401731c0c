apiVersion: v1
kind: Namespace
metadata:
  name: tlcoord
  labels:
    pod-security.kubernetes.io/enforce: baseline
