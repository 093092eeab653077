# prometheus --config.file=deploy/prometheus.yaml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 10s

scrape_configs:
  - job_name: tandem
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # With an API key:
    # authorization:
    #   credentials_file: /etc/tandem/api-key
