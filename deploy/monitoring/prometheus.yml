global:
  scrape_interval: 5s

# Compose's DNS gives an address for each replica.
scrape_configs:
  - job_name: gateway
    dns_sd_configs:
      - { names: [gateway], type: A, port: 8000, refresh_interval: 10s }
  - job_name: model-server
    dns_sd_configs:
      - { names: [model-server], type: A, port: 9400, refresh_interval: 10s }
