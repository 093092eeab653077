# docker build -f deploy/Dockerfile -t tandem .
# docker run --gpus all --shm-size=2g --ulimit memlock=-1 -p 127.0.0.1:8000:8000 -v "$PWD/models:/models" \
#   -v tandem:/home/tandem/.cache tandem serve --host 0.0.0.0 -m /models/model.gguf
#
# No CUDA base image is needed: torch's wheel brings CUDA's libraries, and the host brings the driver.
FROM python:3.12-slim

# g++ builds the CPU kernels; KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

# torch has its own layer, because it is most of the image and seldom changes.
RUN pip install --no-cache-dir "torch>=2.11"

COPY pyproject.toml README.md LICENSE /src/
COPY cluster /src/cluster
COPY workers /src/workers
COPY placement /src/placement
COPY kernels /src/kernels
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --create-home --uid 1000 tandem && install -d -o tandem -g tandem /home/tandem/.cache
USER 1000
WORKDIR /home/tandem
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0

EXPOSE 8000
ENTRYPOINT ["tandem"]
CMD ["serve", "--host", "0.0.0.0", "-m", "HuggingFaceTB/SmolLM2-360M-Instruct"]
