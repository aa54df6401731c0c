# Traffic between ranks is not authenticated, so only workers may reach workers, and the coordinator, which
# probes a worker that seems dead. Ranks and snapshots take any port.
# A node can always reach its own pods, so probes need no rule. Outgoing traffic is left open for downloads.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tlworker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tlworker
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tlworker
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tlcoord
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tlcoord
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tlcoord
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        # Users' and Prometheus's namespaces.
        - namespaceSelector:
            matchLabels:
              tlcoord/client: "true"
      ports:
        - {port: grpc}
        - {port: http}
