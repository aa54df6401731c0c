find_package(Catch2 REQUIRED)
find_package(rapidcheck REQUIRED)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)
include(Catch)

tl_library(test_support NO_PRECOMPILED SOURCES support/main.cc support/scratch.cc PUBLIC Catch2::Catch2 tl_base)
target_compile_options(tl_test_support PRIVATE -O0)
# On one file only, so that clones in other folders share the rest of the compile cache.
set_source_files_properties(support/scratch.cc PROPERTIES COMPILE_DEFINITIONS TL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(TL_SANITIZER)  # GCC then misfires on Catch's use of <regex>
  set_source_files_properties(support/main.cc PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
add_custom_target(tests)
add_dependencies(tests tl_thread_sanitizer)  # so that every build compiles and lints it

# Most tests take longer to compile than to run, so they are not optimised. Those that compute a lot say OPTIMISED.
add_library(tl_precompiled_for_tests OBJECT ${PROJECT_BINARY_DIR}/precompiled.cc)
target_precompile_headers(tl_precompiled_for_tests PRIVATE ${TL_PRECOMPILED_HEADERS} <catch2/catch.hpp> <nlohmann/json.hpp>)
target_link_libraries(tl_precompiled_for_tests PRIVATE fmt::fmt)
# Abseil and rapidcheck define NOMINMAX, and GCC uses the header only where that macro is as it was here.
target_compile_options(tl_precompiled_for_tests PRIVATE -O0 -DNOMINMAX)

function(tl_test_program name)
  cmake_parse_arguments(ARG OPTIMISED "" "" ${ARGN})
  tl_program(${name} NO_PRECOMPILED ${ARG_UNPARSED_ARGUMENTS} tl_test_support)
  if(ARG_OPTIMISED)
    tl_precompile(${name})
    target_compile_options(${name} PRIVATE -O1)
  else()
    tl_precompile(${name} tl_precompiled_for_tests)
    target_compile_options(${name} PRIVATE -O0 -DNOMINMAX)
  endif()
  add_dependencies(tests ${name})
endfunction()

set(TL_SKIPPED_STATUS 77)  # see support/skip.h

# tl_tests(program CORES n [TAGS spec] [QUICK]) gives ctest the program's test cases, or those that match a Catch2 spec.
# Ranks that wait for each other crawl beside a busy process, so their tests claim two cores.
# `scripts/test quick` runs the QUICK ones.
function(tl_tests program)
  cmake_parse_arguments(ARG QUICK "CORES;TAGS" "" ${ARGN})
  if(ARG_QUICK)
    set(label LABELS quick)
  endif()
  catch_discover_tests(${program} TEST_SPEC "${ARG_TAGS}~[.]"  # [.] marks tests that run only when named
    PROPERTIES PROCESSORS ${ARG_CORES} SKIP_RETURN_CODE ${TL_SKIPPED_STATUS} ${label})
endfunction()

# Stands in for tests that this build lacks, so that ctest lists them as skipped.
function(tl_skipped_tests name reason)
  add_test(NAME ${name} COMMAND sh -c "echo 'SKIPPED: ${name}: ${reason}' && exit ${TL_SKIPPED_STATUS}")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE ${TL_SKIPPED_STATUS})
endfunction()

add_subdirectory(fuzz)

tl_test_program(unit_tests
  SOURCES fuzz/replay_test.cc unit/attention_plan_test.cc unit/batch_test.cc unit/cluster_test.cc
          unit/chat_test.cc unit/corpus_test.cc unit/data_test.cc unit/sample_order_test.cc unit/foreign_keys_test.cc unit/state_store_test.cc
          unit/tensorboard_test.cc unit/archive_test.cc unit/health_test.cc unit/sharing_test.cc
          unit/job_file_test.cc unit/model_config_test.cc unit/monitoring_test.cc unit/node_test.cc
          unit/plan_test.cc unit/prompts_test.cc unit/snapshot_port_test.cc unit/stalls_test.cc unit/hang_diagnosis_test.cc
          unit/export_test.cc unit/lora_test.cc unit/experts_test.cc unit/sharding_test.cc
          unit/survivors_test.cc unit/batch_tuner_test.cc unit/schedule_test.cc unit/tokenizer_test.cc unit/weights_test.cc
  PRIVATE tl_archive tl_snapshot_store tl_web tl_worker_core tl_output tl_infer tl_train tl_weights tl_fuzz_readers rapidcheck
          SQLiteCpp)
tl_tests(unit_tests CORES 1 QUICK)

tl_test_program(sim_tests OPTIMISED
  SOURCES sim/errands.cc sim/queue_test.cc sim/queue_world.cc sim/ranks.cc sim/referee.cc sim/shells.cc sim/sim_test.cc sim/step_ledger.cc sim/world.cc
  PRIVATE tl_coordinator_core tl_worker_core)
tl_tests(sim_tests CORES 1 QUICK)

tl_test_program(contract_tests OPTIMISED
  SOURCES contract/abort_test.cc contract/attention_test.cc contract/communicator_test.cc contract/device_test.cc
          contract/sampling_test.cc contract/snapshot_test.cc contract/step_test.cc contract/packing_test.cc contract/codec_test.cc
          contract/expert_kernels_test.cc contract/experts_test.cc contract/trade_offs_test.cc support/ranks.cc
  PRIVATE tl_train tl_collectives tl_backend PkgConfig::HIGHWAY)
tl_tests(contract_tests TAGS "[device]" CORES 1 QUICK)
tl_tests(contract_tests TAGS "~[device]" CORES 2)

tl_test_program(e2e_tests
  SOURCES e2e/chaos_test.cc e2e/checkpoint_test.cc e2e/collectives_test.cc e2e/commands_test.cc
          e2e/compatibility_test.cc e2e/hangs_test.cc e2e/launch_test.cc e2e/leftovers_test.cc e2e/logs_test.cc
          e2e/monitoring_test.cc e2e/parity_test.cc e2e/programs_test.cc e2e/recovery_test.cc e2e/service_test.cc
          e2e/hub_test.cc e2e/tensorboard_test.cc
          e2e/snapshots_test.cc e2e/tokens_test.cc e2e/trace_test.cc e2e/generate_test.cc e2e/tokenize_test.cc
          e2e/trade_offs_test.cc e2e/saved_steps_test.cc e2e/output_folder_test.cc e2e/user_actions_test.cc
          e2e/run_once_test.cc e2e/isolation_test.cc e2e/storage_test.cc e2e/exports_test.cc e2e/epochs_test.cc
          e2e/python_stacks_test.cc e2e/python_state_test.cc e2e/torchrun_habits_test.cc e2e/warm_restart_test.cc
          e2e/chat_test.cc e2e/data_files_test.cc e2e/lora_test.cc e2e/experts_test.cc e2e/sharding_test.cc
          e2e/survivors_test.cc e2e/everyday_test.cc e2e/health_test.cc e2e/preemption_test.cc e2e/up_test.cc e2e/upload_test.cc e2e/users_test.cc
          support/storage.cc support/network.cc support/programs.cc support/web.cc
  PRIVATE tl_rpc PkgConfig::HTTPLIB SQLiteCpp)
# A [light] test starts no worker, so it has no ranks and no heartbeat that a busy neighbour could delay.
tl_tests(e2e_tests TAGS "[light]" CORES 1)
tl_tests(e2e_tests TAGS "~[light]" CORES 2)
tl_plug_in(bad_hardware SOURCES support/bad_hardware.cc PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(bad_hardware PRIVATE -fno-sanitize=all)  # a sanitizer calls it before it is ready
set_target_properties(bad_hardware PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET fuse3)
tl_program(storage_stand_in SOURCES support/storage_stand_in.cc PRIVATE PkgConfig::FUSE)
add_dependencies(e2e_tests tlcoord tlworker tlrank tlkeeper bad_hardware storage_stand_in)

add_library(tcp_backend MODULE ${PROJECT_SOURCE_DIR}/examples/tcp_backend.c)
target_include_directories(tcp_backend PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(tcp_backend PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${TL_WARNINGS_AS_ERRORS}>:-Werror>)
set_target_properties(tcp_backend PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(contract_tests tcp_backend)
add_dependencies(e2e_tests tcp_backend)
function(tl_test_backend title backend)
  add_test(NAME "the communicator contract holds for ${title}"
    COMMAND ${CMAKE_COMMAND} -E env TL_TEST_BACKEND=${backend} $<TARGET_FILE:contract_tests> "[communicator]")
  set_tests_properties("the communicator contract holds for ${title}" PROPERTIES PROCESSORS 2)
endfunction()
tl_test_backend(Gloo gloo)
tl_test_backend("the example plug-in" $<TARGET_FILE:tcp_backend>)

tl_program(scale_bench SOURCES bench/scale.cc PRIVATE tl_worker_core tl_rpc tl_spec)
tl_program(peak_bench NO_PRECOMPILED SOURCES bench/peak.cc PRIVATE OpenMP::OpenMP_CXX PkgConfig::HIGHWAY)
add_dependencies(tests scale_bench peak_bench)

if(TL_HAS_CUDA)
  add_subdirectory(emulation)
  target_sources(e2e_tests PRIVATE e2e/emulated_gpu_test.cc e2e/gpu_machines_test.cc)
else()
  tl_skipped_tests("the tests on emulated GPUs" "this build has no CUDA toolkit and NCCL")
endif()
if(TL_HAS_CUDNN)
  add_subdirectory(cudnn)
else()
  tl_skipped_tests("the tests with the real cuDNN" "this build has no cuDNN")
endif()

add_subdirectory(deploy)
