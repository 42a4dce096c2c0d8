# `docker compose up` plays one experiment, prints its result, leaves a report in ./results, and returns.
# docs/compose.md lists the variables.

x-brigand: &brigand
  build:
    context: .
    args:
      BASE: ${BRIGAND_BASE:-python:3.11-slim}
      PACKAGES: ${PACKAGES:-}
  entrypoint: [python, /opt/brigand/compose.py]
  working_dir: /code
  environment:
    KEEP_SERVER: ${KEEP_SERVER:-}
    # The cores are shared among the containers already.
    OPENBLAS_NUM_THREADS: "1"

# Where a spec file, a reward function, a rule or an algorithm is looked for.
x-code: &code ${CODE:-.}:/code:ro

services:
  server:
    <<: *brigand
    command:
      - server
      - spec=${SPEC:-}
      - rule=${RULE:-}
      - algorithm=${ALGORITHM:-}
      - advertise_pages=127.0.0.1:${PAGE_PORT:-7071}
    restart: on-failure:3
    ports: ["127.0.0.1:${PAGE_PORT:-7071}:7071"]
    volumes: ["data:/data", "priors:/priors:ro", "join:/join:ro", "live:/live", *code]

  agent:
    <<: *brigand
    command:
      - agent
      - spec=${SPEC:-}
      - reward_fn=${REWARD_FN:-}
      - concurrency=${CONCURRENCY:-}
      - delay_ms=${DELAY_MS:-}
      - rule=${RULE:-}
      - algorithm=${ALGORITHM:-}
    deploy:
      replicas: ${AGENTS:-4}
    depends_on:
      server: {condition: service_healthy}
    healthcheck: {disable: true}
    volumes: ["join:/join:ro", *code]

  experiment:
    <<: *brigand
    command:
      - experiment
      - name=${EXPERIMENT:-}
      - spec=${SPEC:-}
      - arms=${ARMS:-}
      - cases=${CASES:-}
      # Not COLUMNS, which shells set to the terminal's width.
      - columns=${ARMS_COLUMNS:-}
      - resume=${RESUME:-}
      - top=${TOP:-}
      - rounds=${ROUNDS:-}
      - horizon=${HORIZON:-}
      - algorithm=${ALGORITHM:-}
      - seed=${SEED:-}
      - reward=${REWARD:-}
      - reward_range=${REWARD_RANGE:-}
      - reward_fn=${REWARD_FN:-}
      - goal=${GOAL:-}
      - family=${FAMILY:-}
      - rule=${RULE:-}
      - budget=${BUDGET:-}
      - stop_at=${STOP_AT:-}
      - tolerance=${TOLERANCE:-}
      - retries=${RETRIES:-}
      - pull_timeout=${PULL_TIMEOUT:-}
      - lease=${LEASE:-}
      - patience=${PATIENCE:-}
      - delay_ms=${DELAY_MS:-}
    depends_on: [agent]
    healthcheck: {disable: true}
    # Only to begin with: it becomes the owner of this folder, so that the results are theirs.
    user: root
    secrets: [arms, cases]
    volumes: ["data:/data:ro", "join:/join", "./results:/results", *code]

  priors:
    <<: *brigand
    profiles: [priors]
    command: [priors]
    volumes: ["priors:/data", "join:/join:ro", *code]

  # `docker compose up traffic` starts these two and the server, and runs until it is stopped.
  gateway:
    <<: *brigand
    profiles: [live]
    command: [gateway]
    depends_on: [server]
    healthcheck: {disable: true}
    ports: ["127.0.0.1:${GATEWAY_PORT:-7073}:7073"]
    volumes: ["live:/live", *code]

  traffic:
    <<: *brigand
    profiles: [live]
    entrypoint: [python, /opt/brigand/traffic.py]
    command: [--server=/live/agent.url, "--gateway=http://gateway:7073"]
    # So that it gets the signal to stop.
    init: true
    depends_on: [gateway]
    healthcheck: {disable: true}
    volumes: ["live:/live:ro", *code]

secrets:
  # No secret, but the one kind of mount for which every Compose takes any path, and makes no folder of a mistyped one.
  arms:
    file: ${ARMS:-docker-compose.yml}
  cases:
    file: ${CASES:-docker-compose.yml}

volumes:
  data:
  priors:
  # The gateway's agent.url and its state.
  live:
  # All that agents see of the server: agent.url, and the experiment's name.
  join:
