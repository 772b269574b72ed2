apiVersion: v1
kind: Pod
metadata:
  name: hostnetwork
  labels: {refused: "yes"}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  hostNetwork: true
  containers: [{name: c, image: "busybox:1.37"}]
---
apiVersion: v1
kind: Pod
metadata:
  name: hostpid
  labels: {refused: "yes"}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  hostPID: true
  containers: [{name: c, image: "busybox:1.37"}]
---
apiVersion: v1
kind: Pod
metadata:
  name: hostipc
  labels: {refused: "yes"}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  hostIPC: true
  containers: [{name: c, image: "busybox:1.37"}]
---
apiVersion: v1
kind: Pod
metadata:
  name: greedy
  labels: {refused: "yes"}
  annotations: {smolder.cpus: "17"}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers: [{name: c, image: "busybox:1.37"}]
---
apiVersion: v1
kind: Pod
metadata:
  name: device
  labels: {refused: "yes"}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  restartPolicy: Never
  containers: [{name: c, image: "busybox:1.37", volumeMounts: [{name: kvm, mountPath: /dev/kvm}]}]
  volumes: [{name: kvm, hostPath: {path: /dev/kvm}}]
