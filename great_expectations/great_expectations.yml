# Lets Great Expectations' own API open this directory, to write suites into expectations/.
config_version: 4
analytics_enabled: false
config_variables_file_path: uncommitted/config_variables.yml
expectations_store_name: expectations
validation_results_store_name: results
checkpoint_store_name: checkpoints
stores:
  expectations:
    class_name: ExpectationsStore
    store_backend: {class_name: TupleFilesystemStoreBackend, base_directory: expectations/}
  results:
    class_name: ValidationResultsStore
  checkpoints:
    class_name: CheckpointStore
  validation_definition_store:
    class_name: ValidationDefinitionStore
