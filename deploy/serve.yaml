# `make deploy` applies this to a cluster of its own; `serve deploy deploy/serve.yaml` applies it to yours.
proxy_location: HeadOnly

http_options:
  host: 127.0.0.1 # Serve's default is every interface.
  port: 8000

logging_config:
  enable_access_log: false

applications:
  - name: tandem
    route_prefix: /
    import_path: tandem.cluster.app:build
    args: # These are the flags of `tandem serve`, with underscores.
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      model_draft: HuggingFaceTB/SmolLM2-135M-Instruct
      # Two CPU workers run anywhere. For GPUs, write cuda:0,cuda:1, or drop both lines to use every one.
      device: cpu:0,cpu:1
      split_mode: tensor
      # api_key_file: /etc/tandem/api-key
      # listen: 127.0.0.1:8001 # This port bypasses Serve's proxy, so streams are faster.
