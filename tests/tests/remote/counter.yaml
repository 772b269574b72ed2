# Two counters in the memory of two containers, with a file of each kind that a pod can have.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: counter
spec:
  replicas: 1
  # A pod that does not fit its state is replaced as soon as the template changes.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: counter}
  template:
    metadata:
      labels: {app: counter}
      annotations:
        smolder.resume: $(POD_NAME)
        smolder.memory: 256m
    spec:
      runtimeClassName: smolder
      initContainers:
        - name: init
          image: busybox:1.37
          command: [sh, -c, "echo init >> /disk/events"]
          volumeMounts: &mounts
            - {name: disk, mountPath: /disk}
            - {name: memory, mountPath: /memory}
        - name: sidecar
          image: busybox:1.37
          restartPolicy: Always
          command: [sh, -c, "mkfifo /memory/in /memory/out; while read _ < /memory/in; do n=$((n + 10)); echo $n > /memory/out; done"]
          volumeMounts: *mounts
      containers:
        - name: app
          image: stateful:1
          command:
            - sh
            - -c
            - |
              exec 3>> /disk/log 4>> /seeded/log 5>> /log; mkfifo /in /out
              while read _ < /in; do
                n=$((n + 1)); echo "count $n"; echo $n >&3; echo $n >&4; echo $n >&5
                echo > /memory/in; cat /memory/out > /out
              done
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, "echo stop >> /disk/events"]
          volumeMounts:
            - {name: disk, mountPath: /disk}
            - {name: disk, mountPath: /part, subPath: part}
            - {name: memory, mountPath: /memory}
      volumes:
        - {name: disk, emptyDir: {}}
        - {name: memory, emptyDir: {medium: Memory}}
