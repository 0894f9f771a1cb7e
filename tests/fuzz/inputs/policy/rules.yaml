version: 1
role: proxy
tools:
  bank: {url: "https://[2001:db8::1]:8443/", ca: /etc/ca.pem, certificate: {secret: client}}
  index: {url: "https://index.test/", dataset: words, credential: {query: key, secret: index}}
gateways: ["http://192.0.2.1:8000/"]
releases: [software:223a3bcb2b4c169ca9c6eef452e71b48435f8cc104fd3521dbff14f680ff8492]
resolvers: ["192.0.2.1:5353"]
infrastructure:
  - {unit: backup.service, to: 192.0.2.0/24, tcp: 873}
  - {cgroup: /probe, to: "2001:db8::1", protocol: icmpv6}
  - {unit: snmpd.service, listen: 161, protocol: udp, from: any}
  - {service: time, to: 192.0.2.1}
  - {service: ssh, unit: dropbear.service}
