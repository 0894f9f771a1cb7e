role: proxy
apps:
  assistant:
    command: [python3, /opt/assistant/main.py]
    env: {OPENAI_BASE_URL: "http://llm.worker/v1"}
    prewarm: 4
    tools: [search, docs]
    workers: [llm]
tools:
  search:
    url: https://api.search.test/v1/
    methods: [GET, POST]
    credential: {header: Authorization, secret: search-key}
  docs:
    url: http://*.docs.test:8080/
    addresses: [192.0.2.0/24]
resolvers: [192.0.2.1]
infrastructure:
  - service: dhcp
