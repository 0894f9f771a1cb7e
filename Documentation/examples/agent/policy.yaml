role: proxy
apps:
  assistant:
    command: [/opt/agent/bin/python, /opt/agent/agent.py]
    env: {OPENAI_BASE_URL: "https://api.model.test/v1", OPENAI_API_KEY: unused}
    tools: [model, search, weather]
tools:
  model:
    url: https://api.model.test/v1/chat/completions
    methods: [POST]
    credential: {header: Authorization, secret: model-key}
  search:
    url: https://api.search.test/v1/
    methods: [GET]
  weather:
    url: https://weather.test/forecast
    methods: [GET]
