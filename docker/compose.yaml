# The demo shop with Redis, Prometheus and Grafana: docker compose -f docker/compose.yaml up --build
# Nothing here asks for a key or a password, so every port is published on loopback alone.
name: penchant

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  penchant:
    <<: *confined
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [demo, --allow-anonymous]
    environment:
      PENCHANT_STORE: redis://redis:6379
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 2m
    stop_grace_period: 25s
    depends_on:
      redis: {condition: service_healthy}

  redis:
    <<: *confined
    image: redis:7.4
    user: redis
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 1m

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/penchant/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/penchant.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/penchant.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/penchant.yaml:ro
      - ../helm/penchant/files/dashboard.json:/etc/dashboards/penchant.json:ro
      - grafana:/var/lib/grafana

  # Traffic for the dashboard: docker compose -f docker/compose.yaml run --rm load
  load:
    <<: *confined
    profiles: [load]
    build: {context: .., dockerfile: docker/Dockerfile, target: load}
    command: [load, "http://penchant:8000", --rate=50, --seconds=300]
    depends_on:
      penchant: {condition: service_healthy}

volumes:
  redis:
  prometheus:
  grafana:
