# The pipeline's only graph. Prefect runs these same stages, one task each.
stages:
  collect:
    desc: Copy new raw logs into data/ and version them in data.dvc.
    cmd: fibinet collect
    always_changed: true
    outs: [work/versions]

  ingest:
    desc: Write typed Parquet by day. Only new and changed files are read.
    cmd: fibinet ingest
    deps: [work/versions/data, work/versions/as-of, work/versions/code]
    params: [schema]
    outs:
      - work/partitions: {persist: true}

  validate:
    desc: Check the logs with Great Expectations, and quarantine bad files and days.
    cmd: fibinet validate
    deps: [work/partitions, great_expectations/expectations, work/versions/code]
    params: [schema]
    outs: [work/validated, reports/data-quality]

  features:
    desc: Build the side tables and the history behind Feast's feature views.
    cmd: fibinet features
    deps: [work/validated, work/partitions, work/versions/code]
    params: [schema]
    outs:
      - work/features: {persist: true}

  # DVC runs independent stages in the order of this file, so a failure in training leaves the
  # online features fresh. Only `promote` depends on this stage: training needs no online store.
  materialize:
    desc: Write the features that changed to the online store.
    cmd: fibinet materialize
    always_changed: true
    deps: [work/features]
    outs: [work/materialized]

  dataset:
    desc: Join point in time, split, fit the encoder on the training rows, and encode.
    cmd: fibinet dataset
    deps: [work/features, work/partitions, work/versions/data, work/versions/code]
    params: [schema, dataset]
    outs: [work/dataset]

  train:
    foreach: ${models}
    do:
      desc: Train one model. If it fails, the other models are still trained.
      cmd: fibinet train ${key} --keep-going
      deps: [work/dataset, work/versions/code, work/versions/own-models]
      params:
        - dataset
        - training
        - models.${key}
      outs:
        - work/models/${key}

  compare:
    desc: Rank the models on the validation rows, and report on the test rows.
    cmd: fibinet compare
    deps: [work/models, work/dataset, work/versions/code]
    params: [models, comparison]
    outs: [work/blend, reports/leaderboard.json, reports/index.html]
    metrics: [reports/metrics.json]
    plots:
      - reports/learning-curves: {x: epoch, y: validation_loss}

  promote:
    desc: Make the winner the champion, if it passes the gate.
    cmd: fibinet promote
    always_changed: true
    deps: [reports/leaderboard.json, work/materialized]
