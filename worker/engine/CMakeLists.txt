tl_library(host_streams SOURCES device/cpu/streams.cc PUBLIC tl_base)

tl_library(cpu_device NO_PRECOMPILED
  SOURCES device/cpu/attention.cc device/cpu/cached_attention.cc
          device/cpu/codecs.cc device/cpu/cpu_device.cc device/cpu/kernels.cc device/cpu/linear.cc
          device/cpu/matmul.cc device/cpu/optimizer.cc device/cpu/row_kernels.cc device/cpu/sample_tokens.cc
          device/cpu/strip.cc device/cpu/thin_matmul.cc
          device/cpu/grouped_linear.cc device/cpu/routing.cc
  PUBLIC tl_host_streams
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::HIGHWAY)

tl_library(comm SOURCES comm/chunked.cc comm/hierarchical.cc comm/store.cc PUBLIC tl_base)
tl_library(backend NO_PRECOMPILED
  SOURCES backend/backend.cc comm/gloo_backend.cc comm/host_communicator.cc comm/host_reduction.cc
          comm/neighbours.cc comm/plug_in_backend.cc comm/shared_memory_backend.cc comm/staged.cc
  PUBLIC tl_comm
  PRIVATE tl_cpu_device OpenMP::OpenMP_CXX ${GLOO_LIBRARY})

tl_library(model
  SOURCES device/offload_buffer.cc model/adapters.cc model/attention.cc model/context_exchange.cc model/decoder.cc
          model/embedding.cc model/linear.cc model/lm_head.cc model/mlp.cc model/parameters.cc model/qk_norm.cc
          model/residual_output.cc model/tp_collectives.cc model/workspace.cc
          model/expert_exchange.cc model/expert_turns.cc model/moe.cc
  PUBLIC tl_comm tl_host_streams tl_plan)

tl_library(optim
  SOURCES optim/gradient_sync.cc optim/model_state.cc optim/optimizer_state.cc optim/shard_mover.cc
  PUBLIC tl_model tl_weights)

tl_library(runtime
  SOURCES runtime/base_model.cc runtime/batch_partition.cc runtime/groups.cc runtime/initial_weights.cc runtime/job_inputs.cc
          runtime/micro_batches.cc runtime/output_lease.cc runtime/pipeline_runner.cc
          runtime/stage_model.cc runtime/step_work.cc runtime/timeline.cc
  PUBLIC tl_optim tl_output)

tl_library(checkpoint
  SOURCES checkpoint/checkpointer.cc checkpoint/live_state.cc checkpoint/restore.cc checkpoint/run.cc checkpoint/shard_writer.cc
          checkpoint/snapshot_reader.cc checkpoint/snapshotter.cc
  PUBLIC tl_runtime tl_snapshot_link)

tl_library(train
  SOURCES train/batch_tuner.cc train/dynamic_batching.cc train/learning_rate.cc train/loss_watch.cc train/metrics_file.cc
          train/progress_reporter.cc train/resume.cc train/run_report.cc train/saver.cc train/step_runner.cc
          train/tensorboard.cc train/trace_file.cc train/trainer.cc
  PUBLIC tl_checkpoint
  PRIVATE Boost::headers)

tl_library(health SOURCES health/device_tests.cc health/node_check.cc PUBLIC tl_train tl_backend)
tl_library(errand
  SOURCES errand/continuation.cc errand/errand.cc errand/prepare.cc errand/save.cc errand/save_program.cc
  PUBLIC tl_train tl_health tl_channel)

tl_library(infer
  SOURCES infer/batch.cc infer/completions_file.cc infer/evaluate.cc infer/generate.cc infer/pass_runner.cc
          infer/prompts.cc
  PUBLIC tl_runtime)

tl_library(collectives SOURCES collectives/checks.cc collectives/collectives_task.cc PUBLIC tl_runtime)

tl_program(tlrank
  SOURCES rank/main.cc rank/worker_channel.cc
  PRIVATE tl_infer tl_collectives tl_backend tl_errand)

if(TL_HAS_CUDA)
  # Listed apart, since the tests also build them against an emulation.
  set(host_sources
    backend/cuda_entry.cc comm/nccl/environment.cc comm/nccl/nccl_backend.cc comm/nccl/session.cc
    device/cuda/chunked_attention.cc device/cuda/cuda_device.cc device/cuda/cuda_kernels.cc device/cuda/cuda_stream.cc
    device/cuda/fused_attention.cc device/cuda/matmul.cc device/cuda/packed_attention.cc device/cuda/staging.cc
    device/cuda/stopwatch.cc
                   device/cuda/expert_kernels.cc)
  set(kernels
    cached_attention.cu codecs.cu cross_entropy.cu elementwise.cu embedding.cu gelu.cu glu.cu heads.cu norm.cu
    optimizer.cu regroup.cu rope.cu routed_rows.cu router.cu rows.cu sample_tokens.cu softmax.cu)
  list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/device/cuda/kernels/)

  # Which graphs a job compiles. The tests also hand them to the real cuDNN, without a GPU.
  tl_library(attention_graphs NO_PRECOMPILED SOURCES device/cuda/attention_graphs.cc device/cuda/check.cc PUBLIC tl_base)
  target_include_directories(tl_attention_graphs SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})

  add_library(tl_cuda_host OBJECT ${host_sources})
  tl_configure(tl_cuda_host)
  set_target_properties(tl_cuda_host tl_attention_graphs PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  set_target_properties(tl_cuda_host PROPERTIES KERNELS "${kernels}")
  target_include_directories(tl_cuda_host SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_link_libraries(tl_cuda_host PUBLIC tl_attention_graphs)

  tl_plug_in(tlcoord_cuda SOURCES ${kernels} PRIVATE tl_cuda_host CUDA::cudart CUDA::cublasLt ${NCCL_LIBRARY})
  if(TL_HAS_CUDNN)
    tl_library(cudnn NO_PRECOMPILED SOURCES device/cuda/cudnn.cc PUBLIC tl_attention_graphs PRIVATE ${CUDNN_LIBRARY} CUDA::nvrtc CUDA::cudart)
    set_target_properties(tl_cudnn PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    target_include_directories(tl_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
    target_compile_definitions(tl_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
    target_link_libraries(tlcoord_cuda PRIVATE tl_cudnn)
  else()
    target_sources(tlcoord_cuda PRIVATE device/cuda/cudnn_absent.cc)
  endif()
endif()
