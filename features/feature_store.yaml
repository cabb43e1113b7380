project: fibinet
provider: local
registry: ../work/feast/registry.db
offline_store:
  type: fibinet.features.offline_store.AsOfOfflineStore
online_store:
  type: sqlite
  path: ../work/feast/online.db
entity_key_serialization_version: 3
