# Qwen3.8-27B, drafted by DFlash2, on two 16 GB GPUs.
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
      model: /models/Qwen3.8-27B-Q4_K_M.gguf
      model_draft: /models/Qwen3.8-27B-DFlash2-Q4_K_M.gguf # The drafter's kind is read from the file.
      alias: qwen3.8-27b
      device: cuda:0,cuda:1
      split_mode: tensor
      parallel: 2 # Each sequence's recurrent state takes memory from the KV cache.
      ubatch_size: 512
      cache_type_k: q8_0
      listen: 127.0.0.1:8001 # This port bypasses Serve's proxy, so streams are faster.
      # api_key_file: /etc/tandem/api-key
