# Gemma 4 26B-A4B, drafted by EAGLE-3, on all GPUs.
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
      model: /models/gemma-4-26B-A4B-it-Q4_K_M.gguf
      model_draft: RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3 # The drafter's kind is read from the file.
      alias: gemma-4-26b-a4b
      spec_draft_n_max: 3
      max_model_len: 32k
      listen: 127.0.0.1:8001 # This port bypasses Serve's proxy, so streams are faster.
      # api_key_file: /etc/tandem/api-key
