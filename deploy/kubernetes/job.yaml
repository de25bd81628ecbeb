# An example of a client: it needs the node's socket and the broker's group, and no shared memory,
# host network or privilege. It measures the hand-off on its node; put your own image in its place.
apiVersion: batch/v1
kind: Job
metadata:
  name: ferry-example
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        supplementalGroups: [7461]
      containers:
        - name: client
          image: tensorferry:0.1.0
          command: [ferry, bench]
          env:
            - name: FERRY_SOCKET
              value: /run/tensorferry/ferryd.sock
            # Pods on other nodes reach this node's channels as KIND/NAME@NODE_IP:7461.
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: socket
              mountPath: /run/tensorferry
      volumes:
        - name: socket
          hostPath:
            path: /run/tensorferry
            type: Directory
