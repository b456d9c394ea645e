# Gives GPU workers the node's InfiniBand or RoCE adapters, for jobs of several nodes.
# The resource is named by the cluster's RDMA device plugin: see `kubectl describe node`.
# A pod cannot raise its own limit on locked memory. Give the nodes' containerd LimitMEMLOCK=infinity.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: worker}
      spec:
        template:
          spec:
            containers:
              - name: worker
                resources:
                  limits: {rdma/rdma_shared_device_a: "1"}
