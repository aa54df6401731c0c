tl_library(spec
  SOURCES foreign_keys.cc gpu_models.cc job_check.cc job_file.cc job_keys.cc job_model.cc job_schema.cc job_sizes.cc job_text.cc names.cc
          section.cc task.cc task_checks.cc task_keys.cc data_keys.cc model_keys.cc run_length.cc trade_offs.cc yaml_document.cc
  PUBLIC tl_model_spec
  PRIVATE PkgConfig::FYAML)
