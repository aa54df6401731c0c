tl_library(fuzz_readers SOURCES entry.cc readers.cc state_readers.cc user_readers.cc
  PRIVATE tl_access tl_archive tl_output tl_plan OpenSSL::Crypto)
set_source_files_properties(user_readers.cc PROPERTIES COMPILE_DEFINITIONS TL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# These are compiled a second time, since their own targets would bring in gRPC, the engine or a main().
set(parsers coordinator/cli/launch/flags.cc coordinator/server/certificates.cc coordinator/server/credentials.cc
            coordinator/web/history.cc worker/engine/train/metrics_file.cc worker/keeper/progress_reader.cc
            worker/keeper/rank_folder.cc)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
target_sources(tl_fuzz_readers PRIVATE ${parsers})

if(TL_SANITIZER STREQUAL fuzzer)
  tl_program(fuzz SOURCES entry.cc PRIVATE tl_fuzz_readers)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
