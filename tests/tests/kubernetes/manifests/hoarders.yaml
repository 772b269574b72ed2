apiVersion: v1
kind: Pod
metadata: {name: runc-volume, labels: {hoarder: "yes"}}
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: c
      image: IMAGE
      command: [sh, -c, "head -c 8000000 /dev/zero > /scratch/f; sleep infinity"]
      volumeMounts: [{name: scratch, mountPath: /scratch}]
  volumes: [{name: scratch, emptyDir: {sizeLimit: 4Mi}}]
---
apiVersion: v1
kind: Pod
metadata: {name: smolder-volume, labels: {hoarder: "yes"}}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: c
      image: IMAGE
      command: [sh, -c, "head -c 8000000 /dev/zero > /scratch/f; sleep infinity"]
      volumeMounts: [{name: scratch, mountPath: /scratch}]
  volumes: [{name: scratch, emptyDir: {sizeLimit: 4Mi}}]
---
apiVersion: v1
kind: Pod
metadata: {name: smolder-root, labels: {hoarder: "yes"}}
spec:
  runtimeClassName: smolder
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: c
      image: IMAGE
      command: [sh, -c, "head -c 8000000 /dev/zero > /f; sleep infinity"]
      resources: {limits: {ephemeral-storage: 4Mi}}
