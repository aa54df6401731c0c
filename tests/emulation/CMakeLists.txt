# build/emulation holds stand-ins for our CUDA library and the driver's NVML. Tests put it in LD_LIBRARY_PATH.

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulation)
find_package(Boost REQUIRED COMPONENTS context)

get_target_property(kernels tl_cuda_host KERNELS)
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX
  COMPILE_OPTIONS "-include;tests/emulation/kernel_language.h;-Wno-unknown-pragmas;-fno-strict-aliasing")

tl_plug_in(emulated_cuda
  SOURCES blocks.cc cublas.cc cudnn.cc memory.cc nccl.cc streams.cc wires.cc ${kernels}
  PRIVATE tl_cuda_host Boost::context)
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME tlcoord_cuda)
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
target_compile_options(emulated_cuda PRIVATE -O1 -g1 ${sanitizers})
target_link_options(emulated_cuda PRIVATE ${sanitizers})

tl_plug_in(emulated_nvml SOURCES nvml.cc)
set_target_properties(emulated_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1)
add_dependencies(tests emulated_cuda emulated_nvml)

# AddressSanitizer must be loaded before the program that loads our library.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so
  OUTPUT_VARIABLE asan OUTPUT_STRIP_TRAILING_WHITESPACE)
file(MAKE_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
file(CREATE_LINK ${asan} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libasan.so SYMBOLIC)

foreach(suite device communicator step experts)
  add_test(NAME "the ${suite} contract holds on an emulated GPU"
    COMMAND ${CMAKE_COMMAND} -E env TL_TEST_DEVICE=cuda --unset=CUDA_VISIBLE_DEVICES
            LD_LIBRARY_PATH=${CMAKE_LIBRARY_OUTPUT_DIRECTORY} LD_PRELOAD=libasan.so
            ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0
            $<TARGET_FILE:contract_tests> "[${suite}],[emulated ${suite}]")
endforeach()
