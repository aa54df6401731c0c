// NVIDIA's driver on a machine without a GPU, for a cuDNN that only compiles. Kernels load, and all else
// fails.

#include <string_view>

namespace {

constexpr int kSuccess = 0;
constexpr int kNoDevice = 100;

int answer(std::string_view function, void** first_argument) {
  static char handle = 0;
  for (const char* gives_handle :
       {"cuLibraryLoad", "cuLibraryGet", "cuModuleLoad", "cuModuleGet", "cuKernelGetFunction"}) {
    if (function.starts_with(gives_handle)) *first_argument = &handle;
  }
  for (const char* about_kernels : {"cuLibrary", "cuModule", "cuKernel", "cuFunc", "cuOccupancy"}) {
    if (function.starts_with(about_kernels)) return kSuccess;
  }
  return kNoDevice;
}

}  // namespace

#define TL_DRIVER_FUNCTION(name) \
  extern "C" int name(void** first_argument) { return answer(#name, first_argument); }
#include "driver_functions.inc"
