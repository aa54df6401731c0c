tl_library(fuzz_readers SOURCES entry.cc readers.cc PRIVATE tl_archive tl_data tl_weights tl_plan)

if(TL_SANITIZER STREQUAL fuzzer)
  tl_program(fuzz SOURCES entry.cc PRIVATE tl_fuzz_readers)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
