# The API tier, with no model library. Build it from the repository's root:
#   docker build -f deploy/gateway.Dockerfile -t tokenport-gateway:0.1.0 .
FROM python:3.11-slim
RUN useradd --uid 10001 --user-group tokenport
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -m venv /opt/venv \
    && pip install "pip>=25.1" \
    && pip install --constraint constraints.txt --group gateway --group tracing
COPY . .
RUN pip install --no-deps .

WORKDIR /
USER 10001:10001
ENV TOKENPORT_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["tokenport", "health", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["tokenport", "gateway"]
