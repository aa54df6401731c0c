tl_library(coordinator_core
  SOURCES core/check_findings.cc core/cluster.cc core/cluster_nodes.cc core/cluster_sessions.cc
          core/cluster_submissions.cc core/cluster_view.cc core/hang_diagnosis.cc core/health_checks.cc
          core/host_memory.cc core/job_files.cc core/job_queueing.cc core/preemption.cc core/queue.cc core/usage.cc
          core/job.cc core/job_errands.cc core/job_failures.cc core/job_planning.cc core/job_stalls.cc
          core/job_status.cc core/launchers.cc core/node_table.cc core/placement.cc core/planning.cc
          core/rendezvous.cc core/resume_point.cc core/root_cause.cc core/scheduler.cc core/stack_groups.cc
          core/stack_rounds.cc core/stalls.cc core/status_json.cc core/stragglers.cc core/utilisation.cc
          core/cluster_probes.cc core/survivors.cc
  PUBLIC tl_plan)

tl_library(server
  SOURCES server/certificates.cc server/client_service.cc server/coordinator.cc server/credentials.cc server/acceptor.cc
          server/log_feed.cc server/log_store.cc server/server.cc server/services.cc server/state_store.cc
          server/session_calls.cc server/state_migration.cc server/switchboard.cc server/upload_store.cc
          server/port_probes.cc server/worker_service.cc
  PUBLIC tl_coordinator_core tl_access
  PRIVATE tl_archive tl_rpc OpenSSL::Crypto SQLiteCpp)

file(GLOB assets CONFIGURE_DEPENDS web/dashboard/*)
add_custom_command(OUTPUT assets.cc
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/web/dashboard -DOUTPUT=assets.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/web/embed.cmake
  DEPENDS ${assets} web/embed.cmake)
tl_library(web
  SOURCES web/history.cc web/metrics.cc web/monitor.cc web/sample.cc web/views.cc web/website.cc assets.cc
  PUBLIC tl_server tl_service
  PRIVATE PkgConfig::PROMETHEUS)

tl_program(tlcoord
  SOURCES cli/admin_commands.cc cli/attendance.cc cli/client.cc cli/cluster_commands.cc cli/completion.cc
          cli/launch/console.cc cli/launch/flags.cc cli/launch/launch_command.cc cli/local_commands.cc
          cli/local_model.cc cli/log_printer.cc cli/main.cc cli/plan_text.cc cli/preview_command.cc
          cli/private_cluster.cc cli/progress_display.cc
          cli/check_text.cc cli/download_command.cc cli/exec_command.cc cli/ssh/down_command.cc cli/ssh/host.cc
          cli/ssh/release.cc cli/ssh/saved_cluster.cc cli/ssh/up_command.cc cli/sweep.cc cli/terminal.cc
          cli/text_output.cc cli/tokenize_command.cc cli/upload.cc
  PRIVATE tl_archive tl_web tl_rpc tl_output CLI11::CLI11 PkgConfig::ABSL_STRINGS)
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_DEFINITIONS TLCOORD_VERSION="${PROJECT_VERSION}")
