# One pod with two GPUs, under KubeRay. Push the image of deploy/Dockerfile to your registry and name it below; then
#   kubectl create secret generic tandem --from-literal=api-key=YOUR_KEY
#   kubectl apply -f deploy/rayservice.yaml
# The API is at the service tandem-serve-svc, port 8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tandem
spec:
  upgradeStrategy:
    type: None # The default starts a second cluster, which waits forever if no GPU is spare.
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: tandem
        route_prefix: /
        import_path: tandem.cluster.app:build
        args:
          model: Qwen/Qwen3-8B-GGUF:Q4_K_M
          split_mode: tensor
          api_key_file: /etc/tandem/api-key
  rayClusterConfig:
    rayVersion: "2.61.0" # Set it to the image's: `pip show ray`.
    authOptions:
      mode: token
    headGroupSpec: # This model fits one machine, so the head is the only pod.
      rayStartParams:
        object-store-memory: "134217728" # Only plans and status pass through it.
      template:
        spec:
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: ray-head
              image: tandem:latest
              env:
                - { name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0" }
                - { name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0" }
                - { name: RAY_maximum_gcs_destroyed_actor_cached_count, value: "50" }
                - { name: RAY_maximum_gcs_dead_worker_cached_count, value: "50" }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "2" }
              volumeMounts:
                - { name: key, mountPath: /etc/tandem, readOnly: true }
                - { name: cache, mountPath: /home/tandem/.cache }
                - { name: shared-memory, mountPath: /dev/shm }
          volumes:
            - { name: key, secret: { secretName: tandem } }
            # This holds models and kernels. A persistent volume avoids new downloads.
            - { name: cache, emptyDir: {} }
            - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
