#pragma once

#include <cstdint>
#include <string>

#include "common/base/files.h"

namespace tlcoord {

// The cores and memory that this process may use, given its affinity and its cgroups' limits.
int usable_cores();
int64_t usable_memory_bytes();

// Nominal fp32 operations a second of one of those cores, from its clock and vector width. 0 if unknown.
double peak_flops_of_core();

// Whether the cores multiply bf16 values at twice that rate. AMD's do if they have AVX-512 BF16. Intel's run
// that instruction slower than the two FMAs that it replaces.
bool cores_double_in_bf16();

std::string host_name();

// Another of our programs, which are installed side by side.
fs::path sibling_program(std::string_view name);

// The folder that a user's program gets in its PYTHONPATH: share/tlcoord/python beside the programs' folder.
fs::path python_folder();

// Our library that holds all that needs CUDA: in LD_LIBRARY_PATH, else in lib/ beside the programs' folder.
// A build without the CUDA toolkit lacks it.
fs::path cuda_library_path();

// A large job needs a socket for each peer, and a large cluster one for each worker.
void raise_descriptor_limit();

}  // namespace tlcoord
