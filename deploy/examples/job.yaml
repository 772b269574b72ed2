# A job that runs untrusted code, with a kernel of its own and no credentials.
apiVersion: batch/v1
kind: Job
metadata:
  name: untrusted
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 600
  template:
    spec:
      runtimeClassName: smolder
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: code
          image: busybox:1.37
          command: [cat, /proc/cmdline]
          resources:
            requests: {cpu: 100m}
            limits: {cpu: "1", memory: 16Mi}
