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
