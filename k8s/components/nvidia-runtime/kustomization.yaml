# For k3s, and any other cluster whose default runtime is not NVIDIA's. Without it a worker sees no GPU there.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: worker}
      spec:
        template:
          spec: {runtimeClassName: nvidia}
