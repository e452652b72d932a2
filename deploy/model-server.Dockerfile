# The model tier. Build it from the repository's root, with the target cpu or gpu:
#   docker build -f deploy/model-server.Dockerfile --target gpu -t tokenport-model-server:0.1.0-gpu .
FROM python:3.11-slim AS base
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache tokenport
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

WORKDIR /src
COPY constraints.txt ./
# The usual torch brings gigabytes of CUDA libraries. For a smaller CPU image, name an index of CPU-only builds.
ARG TORCH_INDEX=
RUN python -m venv /opt/venv \
    && pip install "pip>=25.1" \
    && pip install --constraint constraints.txt ${TORCH_INDEX:+--no-deps --index-url "$TORCH_INDEX"} torch
COPY . .
RUN pip install --constraint constraints.txt ".[tracing]"

WORKDIR /
# Models and compiled kernels are all kept under the home folder, so one volume makes them last.
ENV HOME=/cache TOKENPORT_HOST=0.0.0.0 TOKENPORT_HEALTH_PORT=50052
EXPOSE 50051
# A first start downloads the model and compiles the kernels.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["tokenport", "health", "127.0.0.1:50052"]
ENTRYPOINT ["tokenport", "model-server"]

FROM base AS gpu
# Triton compiles a launcher in C for each kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

FROM base AS cpu
USER 10001:10001
