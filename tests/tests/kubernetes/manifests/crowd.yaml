# Two init containers use and free disk slots. Then the pod has one more container than there are slots.
apiVersion: v1
kind: Pod
metadata: {name: crowd}
spec:
  runtimeClassName: smolder
  restartPolicy: Never
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  initContainers:
    - {name: first, image: other, imagePullPolicy: IfNotPresent, command: [cat, /which]}
    - {name: second, image: "busybox:1.37", command: [test, "!", -e, /which]}
  containers:
    - &idle {name: c1, image: "busybox:1.37", command: [sleep, infinity]}
    - {<<: *idle, name: c2}
    - {<<: *idle, name: c3}
    - {<<: *idle, name: c4}
    - {<<: *idle, name: c5}
    - {<<: *idle, name: c6}
    - {<<: *idle, name: c7}
    - {<<: *idle, name: c8}
    - {<<: *idle, name: c9}
    - {<<: *idle, name: c10}
    - {<<: *idle, name: c11}
    - {<<: *idle, name: c12}
    - {<<: *idle, name: c13}
