tl_library(output
  SOURCES best_checkpoint.cc claims.cc event_files.cc hub_cache.cc hub_model.cc job_data.cc job_weights.cc
          model_files.cc output_folder.cc prepared_files.cc prepared_prompts.cc rehearsal.cc run_record.cc
  PUBLIC tl_weights tl_data)
set_source_files_properties(output_folder.cc PROPERTIES COMPILE_DEFINITIONS TLCOORD_VERSION="${PROJECT_VERSION}")
