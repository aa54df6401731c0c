tl_library(weights
  SOURCES checkpoint.cc checkpoint_folder.cc export.cc hugging_face.cc lora_run.cc lora_weights.cc manifest.cc peft.cc
          random_weights.cc safetensors.cc shards.cc tensor_source.cc weight_files.cc
  PUBLIC tl_plan)
set_source_files_properties(checkpoint.cc lora_weights.cc tensor_source.cc
  PROPERTIES COMPILE_OPTIONS -fopenmp-simd SKIP_PRECOMPILE_HEADERS ON)
