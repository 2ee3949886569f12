# Triton on every GPU, and Milvus, for this machine only. docs/deployment.md has the steps.
name: pathembed

services:
  # Triton needs compute capability 7.5 or more, and starts only if this check passes.
  gpu-check:
    image: &triton nvcr.io/nvidia/tritonserver:${TRITON_VERSION:-26.02}-py3
    entrypoint: [sh, /check_gpus.sh]
    volumes:
      - ./check_gpus.sh:/check_gpus.sh:ro
    deploy: &every-gpu
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  triton:
    image: *triton
    depends_on:
      gpu-check: { condition: service_completed_successfully }
    command:
      - tritonserver
      - --model-repository=/models
      # The built-in entries have no weights until they are exported, and must not stop the rest.
      - --exit-on-error=false
      - --strict-readiness=false
    volumes:
      - type: bind
        source: ${PATHEMBED_REPOSITORY:-../model_repository}
        target: /models
        read_only: true
      # TensorRT's engines take minutes to build.
      - engines:/var/tmp
    ports:
      - 127.0.0.1:8000:8000 # HTTP
      - 127.0.0.1:8001:8001 # gRPC, for --triton
      - 127.0.0.1:8002:8002 # metrics
    shm_size: 1gb
    deploy: *every-gpu
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/v2/health/ready"]
      interval: 10s
      start_period: 30m
    restart: unless-stopped

  milvus:
    image: milvusdb/milvus:${MILVUS_VERSION:-v3.0.5}
    command: [milvus, run, standalone]
    # One container: etcd runs inside it, and segments are plain files in the volume.
    environment:
      DEPLOY_MODE: STANDALONE
      COMMON_STORAGETYPE: local
      ETCD_USE_EMBED: "true"
      ETCD_DATA_DIR: /var/lib/milvus/etcd
      ETCD_CONFIG_PATH: /milvus/configs/etcd.yaml
    volumes:
      - ./etcd.yaml:/milvus/configs/etcd.yaml:ro
      - milvus:/var/lib/milvus
    ports:
      - 127.0.0.1:19530:19530 # for --milvus
    # As in Milvus's own deployments.
    security_opt: [seccomp:unconfined]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:9091/healthz"]
      interval: 10s
      start_period: 2m
    restart: unless-stopped

volumes:
  engines:
  milvus:
