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
              value: efa
          resources:
            limits:
              vpc.amazonaws.com/efa: 1
              hugepages-2Mi: 1Gi # for the buffers of the provider
          securityContext:
            capabilities:
              add: [IPC_LOCK] # registration pins the whole pool
