apiVersion: batch/v1
kind: Job
metadata: {name: ends}
spec:
  backoffLimit: 0
  template:
    spec:
      runtimeClassName: smolder
      restartPolicy: Never
      automountServiceAccountToken: false
      shareProcessNamespace: true
      containers:
        - name: hog
          image: busybox:1.37
          command: [dd, if=/dev/zero, of=/dev/null, bs=200M]
          resources: {limits: {memory: 112Mi}}
        - name: fails
          image: busybox:1.37
          command: [sh, -c, "sleep 1000 & tr '\\0' ' ' < /proc/1/cmdline > /dev/termination-log; exit 42"]
          resources: {limits: {memory: 16Mi}}
