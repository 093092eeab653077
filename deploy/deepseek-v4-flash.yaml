# DeepSeek-V4-Flash, with 2-bit experts, on two 96 GB GPUs.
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
    args:
      model: /models/DeepSeek-V4-Flash-Q2.gguf
      alias: deepseek-v4-flash
      device: cuda:0,cuda:1
      split_mode: tensor
      max_model_len: 128k
      parallel: 8
      listen: 127.0.0.1:8001 # This port bypasses Serve's proxy, so streams are faster.
      # api_key_file: /etc/tandem/api-key
