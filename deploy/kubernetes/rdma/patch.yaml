apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ferryd
spec:
  template:
    spec:
      containers:
        - name: ferryd
          env:
            - name: FERRYD_FABRIC_PROVIDER
              value: verbs
          resources:
            limits:
              rdma/rdma_shared_device_a: 1
          securityContext:
            capabilities:
              add: [IPC_LOCK] # registration pins the whole pool
