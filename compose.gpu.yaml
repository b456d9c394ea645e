# Gives the worker all the host's GPUs. Switch it on in .env with: COMPOSE_FILE=compose.yaml:compose.gpu.yaml
services:
  worker:
    image: tuneyard-worker-cuda
    build:
      target: worker-cuda
      args: [FLASH_ATTN_CUDA_ARCHS, MAX_JOBS]
    environment:
      # If it finds no GPU, it must not quietly train on the CPU.
      TUNEYARD_DEVICE: gpu
    # With no limit it has all the host's memory. To train 8B in full on one H100, that must be 176 GiB.
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
