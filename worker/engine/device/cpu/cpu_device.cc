#include "worker/engine/device/cpu/cpu_device.h"

#include <omp.h>
#include <sys/mman.h>

#include <cstring>

#include "common/base/units.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

class CpuUploader final : public Uploader {
 public:
  void upload(const void* host, Tensor to) override { std::memcpy(to.data, host, to.bytes()); }
  void finish() override {}
};

}  // namespace

CpuDevice::CpuDevice(int threads) {
  omp_set_dynamic(0);
  omp_set_num_threads(threads);
}

DeviceMemory CpuDevice::take_memory(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error("cannot allocate {}: {}", format_size(bytes), errno_text());
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [bytes](std::byte* data) { munmap(data, bytes); }};
}

void CpuDevice::upload(const void* host, Tensor to) { std::memcpy(to.data, host, to.bytes()); }

void CpuDevice::download(Tensor from, void* host) { std::memcpy(host, from.data, from.bytes()); }

void CpuDevice::download_aside(const std::vector<Download>& downloads) {
  for (const auto& [from, to] : downloads) download(from, to);
}

std::unique_ptr<Uploader> CpuDevice::make_uploader() { return std::make_unique<CpuUploader>(); }

void CpuDevice::clear(Tensor tensor) {
  cpu::for_each_chunk(tensor.bytes(), 256 << 10,
                      [&](Range part) { std::memset(tensor.data + part.begin, 0, part.size()); });
}

void CpuDevice::copy(Tensor from, Tensor to) {
  if (from.dtype != to.dtype) return cpu::convert<float, BFloat16>(from, to);
  TL_ASSERT(from.bytes() == to.bytes());
  cpu::for_each_chunk(from.bytes(), 256 << 10, [&](Range part) {
    std::memcpy(to.data + part.begin, from.data + part.begin, part.size());
  });
}

void CpuDevice::copy_columns(Tensor from, Range cols, Tensor to, int64_t at) {
  TL_ASSERT(from.dtype == to.dtype && from.rows == to.rows && cols.end <= from.cols &&
            at + cols.size() <= to.cols);
  const int64_t size = size_of(from.dtype);
  cpu::for_each_row(from, [&](int64_t t) {
    std::memcpy(to.data + (t * to.cols + at) * size, from.data + (t * from.cols + cols.begin) * size,
                cols.size() * size);
  });
}

}  // namespace tlcoord
