# Runs the model server on NVIDIA GPUs. The host needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  model-server:
    image: tokenport-model-server:0.1.0-gpu
    build:
      target: gpu
      args:
        TORCH_INDEX: ""
    environment:
      TOKENPORT_DEVICE: cuda # so that a missing driver is an error, not a slow server
      TOKENPORT_TENSOR_PARALLEL: ${TOKENPORT_TENSOR_PARALLEL:-1}
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${TOKENPORT_TENSOR_PARALLEL:-1}
              capabilities: [gpu]
