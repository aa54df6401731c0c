tl_library(base NO_PRECOMPILED
  SOURCES address.cc attention_tiling.cc error.cc files.cc gpus.cc hash.cc host.cc json.cc log.cc
          log_file.cc parallel.cc process.cc process_table.cc python_helper.cc tcp_socket.cc text.cc units.cc
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE spdlog::spdlog PkgConfig::ABSL_STRINGS PkgConfig::UTF8PROC PkgConfig::XXHASH ${CMAKE_DL_LIBS})
set_target_properties(tl_base PROPERTIES POSITION_INDEPENDENT_CODE ON)  # plug-ins link it too
