# A broker and any number of workers on one machine:
#   docker compose -p edgepool -f deploy/compose.yml up --detach --scale worker=3
#   docker compose -p edgepool -f deploy/compose.yml run --rm client workers

x-edgepool: &edgepool
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-member: &member
  <<: *edgepool
  environment:
    EDGEPOOL_URL: /pool/url
  depends_on:
    broker:
      condition: service_healthy

services:
  broker:
    <<: *edgepool
    command: [broker, --lan, --host, broker, --data, /data, --url-file, /pool/url]
    volumes: ["data:/data", "pool:/pool"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, edgepool, workers, --pool, /pool/url]
      interval: 10s
      start_period: 30s

  worker:
    <<: *member
    command: [worker, --wait, --threads, "${EDGEPOOL_THREADS:-1}"]
    volumes: ["pool:/pool:ro", "cache:/cache"]
    restart: on-failure
    stop_grace_period: 5m

  client:
    <<: *member
    profiles: [client]
    working_dir: /work
    volumes: ["pool:/pool:ro", "${EDGEPOOL_WORK:-.}:/work"]

volumes:
  data:
  pool:
  cache:
