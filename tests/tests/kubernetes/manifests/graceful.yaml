apiVersion: v1
kind: Pod
metadata: {name: graceful}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 60
  containers:
    - name: c
      image: busybox:1.37
      command: [sh, -c, "trap 'echo saved > /out/state; exit' TERM; sleep infinity & wait"]
      volumeMounts: [{name: out, mountPath: /out}]
  volumes: [{name: out, hostPath: {path: /var/tmp/graceful, type: DirectoryOrCreate}}]
