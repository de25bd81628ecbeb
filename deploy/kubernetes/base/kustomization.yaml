# One broker on each node, over TCP:
#
#   head -c 32 /dev/urandom > cluster.key
#   kubectl create secret generic tensorferry-key --from-file=cluster.key
#   kubectl apply -k deploy/kubernetes/base
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml
configMapGenerator:
  - name: ferryd
    files:
      - ferryd.ini
images:
  - name: tensorferry
    newName: tensorferry # where you pushed the image of deploy/container
    newTag: 0.1.0
