# AWS EFA. Nodes need the EFA device plugin, and a security group that is open to itself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: patch.yaml
