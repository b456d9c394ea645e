apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: tuneyard-worker-cuda
          env:
            - {name: TUNEYARD_DEVICE, value: gpu}
          # The GPUs are the most that a job can have on one node. Raise the cores with them.
          # The memory trains 8B in full on one H100. For LoRA on 8B, 48Gi will do: see docs/deployment.md.
          resources:
            requests: {cpu: "4", memory: 176Gi}
            limits: {nvidia.com/gpu: "1", memory: 176Gi}
