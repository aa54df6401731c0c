tl_library(cpu_device
  SOURCES device/cpu/attention.cc device/cpu/cpu_device.cc device/cpu/kernels.cc device/cpu/linear.cc
          device/cpu/row_kernels.cc device/cpu/streams.cc
  PUBLIC tl_base
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::HIGHWAY ${DNNL_LIBRARY})

tl_library(comm SOURCES comm/groups.cc comm/store.cc PUBLIC tl_plan)
tl_library(gloo_backend SOURCES comm/gloo_backend.cc PUBLIC tl_comm PRIVATE OpenMP::OpenMP_CXX ${GLOO_LIBRARY})

tl_library(model SOURCES model/decoder.cc model/parameters.cc PUBLIC tl_comm tl_weights PRIVATE OpenMP::OpenMP_CXX)

tl_library(data
  SOURCES data/corpus.cc data/data_files.cc data/merges.cc data/samples.cc data/token_cache.cc data/token_file.cc
          data/tokenizer.cc data/tokenizer_file.cc
  PUBLIC tl_weights
  PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)

tl_library(checkpoint
  SOURCES checkpoint/checkpointer.cc checkpoint/generation.cc
  PUBLIC tl_model
  PRIVATE OpenMP::OpenMP_CXX)

tl_library(train
  SOURCES train/learning_rate.cc train/metrics_file.cc train/step_runner.cc train/trainer.cc train/training_inputs.cc
  PUBLIC tl_checkpoint tl_data)

tl_program(tlrank SOURCES rank/main.cc rank/worker_channel.cc PRIVATE tl_train tl_cpu_device tl_gloo_backend)
