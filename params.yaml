# Every setting and its default is listed in fibinet's docs/settings.md.

logs:
  # A file, a directory, a glob or s3://bucket/prefix. With `data`, put the files there yourself.
  path: data
  simulate: {days: 10, rows_per_day: 10000, seed: 0}

# Simulated ad impressions. A file that you add to data/ is picked up like the others.
schema:
  label: click
  time: {column: time, format: iso, zone: UTC}
  user: user_id
  item: ad_id
  position: position  # Training separates its effect, and ranking does not need it.
  fields:
    user_id: categorical
    ad_id: categorical
    site: categorical
    device: categorical
    position: categorical
    hour: hour
    experiment: categorical  # pure noise
    request_ms: numeric  # pure noise
  tables:
    users:
      files: users.*
      key: user_id
      fields: {segment: categorical, age: categorical}
    ads:
      files: ads.*
      key: ad_id
      fields:
        category: categorical
        topics: {kind: multi, separator: "|"}
        price: numeric
  history:
    user: {keys: [user_id]}
    ad: {keys: [ad_id]}

dataset:
  split: auto  # The newest complete days validate and test; without a time, the last rows.

# For all models. A model may have its own `training` section.
training:
  seed: 0

# The candidate models. The winner is chosen on the validation rows.
models:
  fibinet: {}
  fibinetpp: {}
  fm: {}
  ffm: {}
  deepfm: {}
  xdeepfm: {}
  lr: {}

comparison:
  blend: true

promotion:
  registry: registry  # A directory, or s3://bucket/prefix.
