# One job's export on vLLM, for production traffic. It is apart from the overlays: see docs/using-models.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tuneyard
resources:
  - vllm.yaml
images:
  - {name: tuneyard-api, newName: registry.example.com/tuneyard-api, newTag: 0.1.0}
  - {name: vllm, newName: vllm/vllm-openai, newTag: v0.36.0}
configMapGenerator:
  # Its name changes with its content, so another job is rolled out as another image would be.
  - name: vllm
    literals:
      # An id, since an alias that moved would give new pods another model than the old ones have.
      - JOB=job-0123456789abcdef
      # What callers give as `model`.
      - MODEL_NAME=bot
