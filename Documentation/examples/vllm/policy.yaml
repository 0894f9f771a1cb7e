# NOT RUN: this passes "relgatectl policy check", but has not been run with vLLM or a GPU.
role: worker
apps:
  llm:
    backend:
      - /bin/sh
      - -c
      - >-
        exec vllm serve /models/chat --served-model-name default
        --host 127.0.0.1 --port "$PORT"
        --no-enable-prefix-caching --mm-processor-cache-gb 0
        --no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log
        --enforce-eager
    env: {HF_HUB_OFFLINE: "1", VLLM_NO_USAGE_STATS: "1"}
    devices: [/dev/nvidia0, /dev/nvidiactl, /dev/nvidia-uvm]
    model:
      path: /models/chat
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
log: http://192.0.2.1:8000/
infrastructure:
  - service: dhcp
