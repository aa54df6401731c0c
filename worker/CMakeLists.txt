tl_library(worker_core SOURCES core/node.cc PUBLIC tl_base tl_messages)

tl_program(tlworker
  SOURCES daemon/coordinator_link.cc daemon/daemon.cc daemon/log_shipper.cc daemon/main.cc daemon/rank_process.cc
  PRIVATE tl_worker_core tl_rpc CLI11::CLI11)
set_source_files_properties(daemon/main.cc PROPERTIES COMPILE_DEFINITIONS TLCOORD_VERSION="${PROJECT_VERSION}")

add_subdirectory(engine)
