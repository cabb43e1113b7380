# `fibinet up` deploys these, and so does `prefect deploy --all`.
name: fibinet

pull:
  - fibinet.flows.stages.enter_project: {}

# Runs of one project wait for each other on a file lock. A `concurrency_limit` is not needed, and
# would cancel the active run when the server restarts.
deployments:
  - name: nightly
    description: The whole pipeline, from raw logs to a promotion decision.
    entrypoint: fibinet.flows.nightly.nightly
    schedules:
      - {slug: nightly, cron: "0 3 * * *", timezone: UTC}
    work_pool: {name: cpu}

  - name: backfill
    description: One nightly run for each day of a date range, oldest first.
    entrypoint: fibinet.flows.nightly.backfill
    work_pool: {name: cpu}

  - name: gpu
    description: The training stages of a nightly run.
    entrypoint: fibinet.flows.training.train_models
    work_pool: {name: gpu}
