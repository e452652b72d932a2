# A gateway on http://127.0.0.1:8000, and model servers on the CPU. docs/deploying.md has the rest.
#   docker compose up --scale model-server=2
name: tokenport

services:
  gateway:
    image: tokenport-gateway:0.1.0
    build:
      context: .
      dockerfile: deploy/gateway.Dockerfile
    # The name resolves to every replica, and the gateway follows it as they come and go.
    command: [--backend, "model-server:50051"]
    environment:
      # A bare name passes a variable on only if it is set, since an empty key stops a server.
      - TOKENPORT_API_KEY
      # With callers' keys and none between the tiers, the first of theirs serves as that too.
      - TOKENPORT_BACKEND_KEY${TOKENPORT_API_KEY:+=${TOKENPORT_BACKEND_KEY:-${TOKENPORT_API_KEY}}}
      # It cannot see that its port is published on the loopback, where it would check names by itself.
      - TOKENPORT_ALLOWED_HOST=gateway ${TOKENPORT_ALLOWED_HOST:-}
      - TOKENPORT_LOG_FORMAT=${TOKENPORT_LOG_FORMAT:-}
      - OTEL_EXPORTER_OTLP_ENDPOINT=${OTEL_EXPORTER_OTLP_ENDPOINT:-}
    ports: ["${TOKENPORT_HOST:-127.0.0.1}:${TOKENPORT_PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, tokenport, health, "http://127.0.0.1:8000/health"]
    depends_on:
      model-server:
        condition: service_healthy
    init: true
    restart: unless-stopped
    stop_grace_period: 30s # longer than --grace-period

  # It publishes no port, so that there can be several.
  model-server:
    image: tokenport-model-server:0.1.0
    build:
      context: .
      dockerfile: deploy/model-server.Dockerfile
      target: cpu
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: [--metrics-port, "9400"]
    environment:
      - TOKENPORT_MODEL=${TOKENPORT_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      # The key between the tiers, or else callers' keys.
      - TOKENPORT_API_KEY${TOKENPORT_BACKEND_KEY:+=${TOKENPORT_BACKEND_KEY}}
      - TOKENPORT_THREADS=${TOKENPORT_THREADS:-}
      - TOKENPORT_KV_CACHE_SIZE=${TOKENPORT_KV_CACHE_SIZE:-}
      - TOKENPORT_QUANTIZE=${TOKENPORT_QUANTIZE:-}
      - TOKENPORT_LOG_FORMAT=${TOKENPORT_LOG_FORMAT:-}
      - OTEL_EXPORTER_OTLP_ENDPOINT=${OTEL_EXPORTER_OTLP_ENDPOINT:-}
      - HF_TOKEN=${HF_TOKEN:-}
    volumes: ["models:/cache"]
    healthcheck:
      test: [CMD, tokenport, health, "127.0.0.1:50052"]
    init: true
    restart: unless-stopped
    stop_grace_period: 30s

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/tokenport.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  models:
  metrics:
