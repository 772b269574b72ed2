apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: smolder
handler: smolder
# The overhead is the memory that a pod's VM takes beyond its containers. docs/performance.md has the measurement.
overhead:
  podFixed:
    memory: 128Mi
scheduling:
  nodeSelector:
    smolder: enabled
