# Every module is one target, and includes are written from the repository's root.

set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_link_options(LINKER:--as-needed)

function(tl_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wnon-virtual-dtor
    -Wno-missing-field-initializers  # designated initialisers leave members at their defaults
    -Wno-restrict                    # GCC 12 misfires on std::string concatenation
    $<$<BOOL:${TL_WARNINGS_AS_ERRORS}>:-Werror>)
endfunction()

# tl_library(name SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...]) makes tl_<name>.
function(tl_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(tl_${name} STATIC ${ARG_SOURCES})
  tl_configure(tl_${name})
  target_link_libraries(tl_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# tl_program(name SOURCES ... PRIVATE libraries...)
function(tl_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PRIVATE" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  tl_configure(${name})
  target_link_libraries(${name} PRIVATE ${ARG_PRIVATE})
endfunction()
