# Sets TL_HAS_CUDA if the toolkit and NCCL are there, and TL_HAS_CUDNN if cuDNN and its front end are too.

set(TL_HAS_CUDA OFF)
set(TL_HAS_CUDNN OFF)
if(TL_CUDA)
  find_package(CUDAToolkit 12.3 QUIET)
endif()
if(NOT CUDAToolkit_FOUND)
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(WARNING "Building without GPUs: the CUDA toolkit is here, but NCCL is not. Install libnccl-dev.")
  return()
endif()

set(TL_HAS_CUDA ON)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
# A100; RTX 3090 and A10; RTX 4090 and L40S; H100, also as PTX for any later GPU. Then B200 and RTX 5090.
set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
string(APPEND CMAKE_CUDA_FLAGS " -DFMT_USE_CONSTEXPR=1")  # fmt 9 turns it off for nvcc, and then fails as C++20
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2

find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
if(CUDNN_INCLUDE_DIR AND CUDNN_FRONTEND_INCLUDE_DIR AND CUDNN_LIBRARY)
  set(TL_HAS_CUDNN ON)
else()
  message(WARNING "Building without fused attention, so bf16 will be slower: cuDNN 9 or its front end is missing.")
endif()
