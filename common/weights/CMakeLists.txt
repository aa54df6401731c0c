tl_library(weights
  SOURCES checkpoint.cc checkpoint_folder.cc export.cc hugging_face.cc manifest.cc safetensors.cc shards.cc
  PUBLIC tl_plan)
