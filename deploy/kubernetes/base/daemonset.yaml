apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ferryd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ferryd
  # A new broker starts empty and its clients must connect anew, so you choose the moment.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ferryd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9461"
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: ferryd
          image: tensorferry
          args: [--config, /etc/tensorferry/config/ferryd.ini]
          env:
            - name: FERRYD_BROKER_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: FERRYD_FABRIC_ADVERTISE
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: fabric
              containerPort: 7461
            - name: metrics
              containerPort: 9461
          # No liveness probe: a restart would lose messages, and a broker that fails exits.
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
          resources:
            requests:
              cpu: "1"
              memory: 5Gi
            limits:
              memory: 5Gi
          # Root, without its capabilities, because the kubelet makes the socket's folder for root.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: socket
              mountPath: /run/tensorferry
            - name: config
              mountPath: /etc/tensorferry/config
            - name: key
              mountPath: /etc/tensorferry/key
      volumes:
        - name: socket
          hostPath:
            path: /run/tensorferry
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: ferryd
        - name: key
          secret:
            secretName: tensorferry-key
            defaultMode: 0400
