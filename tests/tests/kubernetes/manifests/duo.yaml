apiVersion: v1
kind: ConfigMap
metadata: {name: duo}
data: {greeting: hello}
---
apiVersion: v1
kind: Secret
metadata: {name: duo}
stringData: {word: first}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: duo}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: /var/tmp/duo}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: duo}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: duo
  annotations: {note: one}
spec:
  runtimeClassName: smolder
  securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000}
  terminationGracePeriodSeconds: 120
  initContainers:
    - name: prepare
      image: busybox:1.37
      command: [sh, -ec, "mkfifo /disk/fifo; mkdir -p /memory/site; echo a page > /memory/site/index.html"]
      volumeMounts:
        - {name: disk, mountPath: /disk}
        - {name: memory, mountPath: /memory}
  containers:
    - name: server
      image: busybox:1.37
      command:
        - sh
        - -c
        - trap 'echo term >> /claim/end; exit' TERM; httpd -p 127.0.0.1:8080 -h /site; echo serving; sleep infinity & wait
      readinessProbe:
        exec: {command: [test, -e, /site/index.html]}
        periodSeconds: 20
        timeoutSeconds: 30
      lifecycle:
        preStop:
          exec: {command: [sh, -c, "echo preStop >> /claim/end"]}
      volumeMounts:
        - {name: disk, mountPath: /disk}
        - {name: memory, mountPath: /site, subPath: site}
        - {name: claim, mountPath: /claim}
        - {name: config, mountPath: /config}
        - {name: config, mountPath: /greeting, subPath: greeting}
        - {name: secret, mountPath: /secret}
        - {name: pod, mountPath: /pod}
        - {name: projected, mountPath: /projected}
    - name: helper
      image: other
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "trap exit TERM; while read -r line; do echo got $line; [ $line != crash ] || exit 3; done"]
      stdin: true
      securityContext: {readOnlyRootFilesystem: true}
      volumeMounts:
        - {name: disk, mountPath: /disk, readOnly: true}
        - {name: memory, mountPath: /memory}
        - {name: host, mountPath: /host, readOnly: true}
  volumes:
    - {name: disk, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
    - {name: claim, persistentVolumeClaim: {claimName: duo}}
    - {name: host, hostPath: {path: /var/tmp/duo}}
    - {name: config, configMap: {name: duo}}
    - {name: secret, secret: {secretName: duo, defaultMode: 0440}}
    - name: pod
      downwardAPI:
        items: [{path: note, fieldRef: {fieldPath: "metadata.annotations['note']"}}]
    - name: projected
      projected:
        sources:
          - secret: {name: duo}
          - serviceAccountToken: {path: token, expirationSeconds: 600}
