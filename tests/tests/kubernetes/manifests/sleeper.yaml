apiVersion: v1
kind: Pod
metadata:
  name: sleeper
  annotations:
    smolder.standby.after: 10s
    # Under emulation, answering a probe is heavy work.
    smolder.standby.cpu: 50%
spec:
  runtimeClassName: smolder
  terminationGracePeriodSeconds: 120
  containers:
    - name: web
      image: busybox:1.37
      command:
        - sh
        - -c
        - >-
          cd /dev/shm; cp /proc/sys/kernel/random/uuid index.html; touch health stop;
          trap 'exit' TERM; httpd -f -vv -p 80 2>&1 | tee /host/requests & wait
      readinessProbe:
        httpGet: {port: 80, path: /health}
        periodSeconds: 3
        timeoutSeconds: 9
      livenessProbe:
        tcpSocket: {port: 80}
        initialDelaySeconds: 10
        periodSeconds: 3
        timeoutSeconds: 9
      lifecycle:
        preStop:
          httpGet: {port: 80, path: /stop}
      volumeMounts: [{name: host, mountPath: /host}]
  volumes:
    - {name: host, hostPath: {path: /var/tmp/sleeper, type: DirectoryOrCreate}}
