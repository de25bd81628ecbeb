# InfiniBand or RoCE. Nodes need an RDMA device plugin; patch.yaml names its resource.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: patch.yaml
