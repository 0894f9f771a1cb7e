role: worker
apps:
  llm:
    # Not a backend: a request can turn llama.cpp's prompt cache back on.
    command:
      - /opt/llm/serve
      - --model
      - /models/model.gguf
      - --no-cache-prompt
      - --cache-ram
      - "0"
      - --log-disable
      - --no-slots
      - --no-webui
      - --offline
    model:
      path: /models/model.gguf
      sha256: 4577c0768935869da7897fad392a0118413e05947c667839712a9331e3a06136
    limits: {memory: 16G}
log: http://192.0.2.1:8000/
infrastructure:
  - service: dhcp
