# The whole service on one machine. Run deploy/new-secrets first: nothing has a default password.
name: rollbook

x-store: &store
  ROLLBOOK_DATABASE_URL: postgresql://rollbook:${POSTGRES_PASSWORD:?run deploy/new-secrets}@postgres/rollbook
  ROLLBOOK_BLOB_URL: minio://rollbook:${S3_SECRET:?run deploy/new-secrets}@s3:8333/rollbook?secure=false

x-rollbook: &rollbook
  image: rollbook:local
  pull_policy: never
  init: true

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=500]  # for about 110 workers: docs/reference/store.md
    restart: unless-stopped
    shm_size: 1gb
    environment:
      POSTGRES_USER: rollbook
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/new-secrets}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, rollbook]
      interval: 3s
      retries: 40

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Its master, volume and filer check no keys, so they stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: rollbook
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run deploy/new-secrets}
    volumes: ["s3:/data"]

  # Builds the image, then makes the tables and the role through which Grafana reads the views.
  setup:
    <<: *rollbook
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: ${EXTRAS:-}
    command: [rollbook, add-reader, rollbook_reader]
    environment:
      <<: *store
      ROLLBOOK_READER_PASSWORD: ${ROLLBOOK_READER_PASSWORD:?run deploy/new-secrets}
    depends_on:
      postgres: {condition: service_healthy}

  ray:
    <<: *rollbook
    restart: unless-stopped
    shm_size: 4gb
    # For GPUs, build with EXTRAS=vllm and add `gpus: all`.
    command: [ray, start, --head, --block, --dashboard-host=0.0.0.0, --disable-usage-stats]
    environment:
      <<: *store
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run deploy/new-secrets}
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["models:/home/rollbook/.cache"]
    depends_on:
      setup: {condition: service_completed_successfully}
      s3: {condition: service_started}

  api:
    <<: *rollbook
    restart: unless-stopped
    command: [rollbook, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *store
      ROLLBOOK_API_TOKEN: ${ROLLBOOK_API_TOKEN:?run deploy/new-secrets}
      ROLLBOOK_READ_TOKEN: ${ROLLBOOK_READ_TOKEN:?run deploy/new-secrets}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/home/rollbook/.cache"]  # for the runs' tokenizers
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8000/ready"]
      interval: 10s
      start_period: 30s
    depends_on:
      setup: {condition: service_completed_successfully}
      s3: {condition: service_started}

  # It has no login, so it has no port on the host: Grafana is the way in.
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [read_token]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/new-secrets}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      PROMETHEUS_URL: http://prometheus:9090
      POSTGRES_ADDRESS: postgres:5432
      POSTGRES_DATABASE: rollbook
      ROLLBOOK_READER_PASSWORD: ${ROLLBOOK_READER_PASSWORD:?run deploy/new-secrets}
      ROLLBOOK_DASHBOARDS: /etc/grafana/dashboards
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      setup: {condition: service_completed_successfully}

secrets:
  read_token:
    environment: ROLLBOOK_READ_TOKEN

volumes:
  postgres:
  s3:
  models:
  prometheus:
  grafana:
