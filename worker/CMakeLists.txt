tl_library(worker_core
  SOURCES core/activity.cc core/errands.cc core/node.cc core/node_warm_restart.cc core/sessions.cc core/spares.cc
          core/survivors.cc
  PUBLIC tl_plan)

tl_library(channel SOURCES channel/rank_channel.cc PUBLIC tl_base tl_messages)
tl_library(snapshot_link
  SOURCES channel/link_check.cc channel/secure_stream.cc channel/snapshot_client.cc channel/snapshot_copier.cc
  PUBLIC tl_base tl_messages
  PRIVATE OpenSSL::SSL)
tl_library(snapshot_store SOURCES daemon/snapshot_server.cc daemon/snapshot_store.cc PUBLIC tl_snapshot_link tl_plan)
tl_program(tlkeeper
  SOURCES keeper/environment.cc keeper/error_output.cc keeper/keeper.cc keeper/main.cc keeper/output_relay.cc
          keeper/ports.cc keeper/progress_reader.cc keeper/python_stacks.cc keeper/rank_folder.cc
          keeper/state_server.cc keeper/stop_signals.cc keeper/warm_restart.cc
          keeper/code_watch.cc keeper/exec_session.cc keeper/file_sessions.cc
  PRIVATE tl_archive tl_channel tl_snapshot_link tl_plan tl_output PkgConfig::ABSL_STRINGS)

tl_program(tlworker
  SOURCES daemon/coordinator_link.cc daemon/custody.cc daemon/daemon.cc daemon/errand_processes.cc daemon/health.cc daemon/log_shipper.cc
          daemon/main.cc daemon/rank_process.cc daemon/spare_processes.cc
          daemon/cgroups.cc daemon/node_description.cc daemon/session_processes.cc daemon/session_relay.cc
          daemon/survivor_processes.cc daemon/work_folder.cc
  PRIVATE tl_worker_core tl_snapshot_store tl_rpc tl_service CLI11::CLI11)
set_source_files_properties(daemon/main.cc PROPERTIES COMPILE_DEFINITIONS TLCOORD_VERSION="${PROJECT_VERSION}")

add_subdirectory(engine)
