tl_library(spec
  SOURCES job_check.cc job_file.cc model_config.cc section.cc yaml_document.cc
  PUBLIC tl_base tl_messages
  PRIVATE PkgConfig::YAML_CPP)
