role: worker
apps:
  llm:
    backend: [serve]
    devices: [/dev/nvidia0]
    limits: {memory: 2G, processes: 64, time: 60}
listen: 7000
metrics: 9100
log: http://192.0.2.1/log
operators: [log.test+0f9ab058+AbMf/gXJsxqhMvHzCHcLEdkbXYC4+IHJwBG/9HJRB66/]
ensemble: {members: [192.0.2.10, "2001:db8::1"], port: 9001}
trust: {version: 1, log: {key: log.test+0f9ab058+AbMf/gXJsxqhMvHzCHcLEdkbXYC4+IHJwBG/9HJRB66/}}
