cmake_minimum_required(VERSION 3.22)
project(tlcoord VERSION 0.1.0 LANGUAGES C CXX)

option(TL_BUILD_TESTS "Define the test programs (target: tests)" ON)
option(TL_CUDA "Build the GPU library if the CUDA toolkit is found" ON)
option(TL_WARNINGS_AS_ERRORS "Fail the build on a warning" OFF)
set(TL_SANITIZER "" CACHE STRING "Instrument everything: address, thread or fuzzer")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
include(cmake/sanitizers.cmake)
include(cmake/precompiled.cmake)
include(cmake/cuda.cmake)

add_subdirectory(proto)
foreach(module base model spec plan weights tokenizer data output rpc service archive)
  add_subdirectory(common/${module})
endforeach()
add_subdirectory(coordinator)
add_subdirectory(worker)
# The control plane spends its time in system calls and in gRPC, and -O1 compiles about a sixth faster than -O2.
foreach(target tlcoord tl_coordinator_core tl_server tl_web tlworker tlkeeper tl_worker_core tl_output
               tl_spec tl_model_spec tl_messages tl_services tl_rpc tl_access tl_service tl_archive)
  target_compile_options(${target} PRIVATE -O1)
endforeach()
# Where the programs look for the Python package, as in an installed tree.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/tlcoord)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/share/tlcoord/python SYMBOLIC)
foreach(script setup-python manage-node)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/deploy/${script} ${PROJECT_BINARY_DIR}/share/tlcoord/${script} SYMBOLIC)
endforeach()

# For the libraries that `tlcoord up` brings along. It is an RPATH, as scripts/package explains.
foreach(program tlcoord tlworker tlrank tlkeeper)
  target_link_options(${program} PRIVATE LINKER:--disable-new-dtags "LINKER:-rpath,$ORIGIN/../lib/tlcoord")
endforeach()
include(cmake/install.cmake)

if(TL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()
