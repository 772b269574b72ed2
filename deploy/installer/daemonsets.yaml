apiVersion: v1
kind: Namespace
metadata:
  name: smolder-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: smolder-install
  namespace: smolder-system
spec:
  selector:
    matchLabels: {app: smolder-install}
  template:
    metadata:
      labels: {app: smolder-install}
    spec:
      nodeSelector:
        smolder: enabled
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      hostPID: true
      containers:
        - name: node
          image: smolder-installer
          command: [sh, /opt/smolder/node.sh, install]
          securityContext: {privileged: true}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          readinessProbe:
            exec: {command: [test, -e, /done]}
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/smolder, readOnly: true}
      volumes:
        - name: config
          configMap: {name: smolder-config}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: smolder-uninstall
  namespace: smolder-system
spec:
  selector:
    matchLabels: {app: smolder-uninstall}
  template:
    metadata:
      labels: {app: smolder-uninstall}
    spec:
      nodeSelector:
        smolder: removed
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      hostPID: true
      containers:
        - name: node
          image: smolder-installer
          command: [sh, /opt/smolder/node.sh, uninstall]
          securityContext: {privileged: true}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          readinessProbe:
            exec: {command: [test, -e, /done]}
            timeoutSeconds: 10
