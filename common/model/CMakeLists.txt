file(GLOB families CONFIGURE_DEPENDS families/*.cc)
tl_library(model_spec
  SOURCES activation_arena.cc blocks/attention.cc blocks/embedding.cc blocks/linear.cc blocks/lm_head.cc blocks/mlp.cc blocks/moe.cc
          blocks/norm.cc blocks/residual_output.cc head_partition.cc lora.cc model_config.cc model_spec.cc rope.cc ${families}
  PUBLIC tl_base tl_messages)
