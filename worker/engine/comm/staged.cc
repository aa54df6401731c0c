#include "worker/engine/comm/decorators.h"
#include "worker/engine/comm/forwarding.h"
#include "worker/engine/device/cpu/streams.h"

namespace tlcoord {
namespace {

// The copies are on the compute stream, which is also where any result is next used.
class Staged final : public Forwarding {
 public:
  Staged(std::unique_ptr<Communicator> group, Device& device)
      : Forwarding(std::move(group)), device_(device) {}

  void all_reduce(Tensor tensor, Reduction reduction, Stream& /*stream*/) override {
    on_copy(tensor, [&](const Tensor& copy) { group().all_reduce(copy, reduction, host_); });
  }

  void reduce_scatter(Tensor tensor, Reduction reduction, Stream& /*stream*/) override {
    on_copy(tensor, [&](const Tensor& copy) { group().reduce_scatter(copy, reduction, host_); });
  }

  void all_gather(Tensor tensor, Stream& /*stream*/) override {
    on_copy(tensor, [&](const Tensor& copy) { group().all_gather(copy, host_); });
  }

  void broadcast(Tensor tensor, int root, Stream& /*stream*/) override {
    on_copy(tensor, [&](const Tensor& copy) { group().broadcast(copy, root, host_); });
  }

  void barrier(Stream& stream) override {
    stream.synchronize();
    group().barrier(host_);
  }

  void exchange(std::vector<Message> messages, Stream& /*stream*/) override {
    staging_.resize(bytes_in(messages));
    std::vector<Message> copies = messages;
    std::byte* next = staging_.data();
    for (Message& copy : copies) {
      if (copy.is_send) device_.download(copy.tensor, next);
      copy.tensor.data = std::exchange(next, next + copy.tensor.bytes());
    }
    group().exchange(copies, host_);
    for (size_t i = 0; i < messages.size(); ++i) {
      if (!messages[i].is_send) device_.upload(copies[i].tensor.data, messages[i].tensor);
    }
  }

 private:
  template <typename Call>
  void on_copy(const Tensor& tensor, Call call) {
    staging_.resize(tensor.bytes());
    device_.download(tensor, staging_.data());
    call(Tensor{staging_.data(), tensor.dtype, tensor.rows, tensor.cols});
    device_.upload(staging_.data(), tensor);
  }

  Device& device_;
  InlineStream host_;
  std::vector<std::byte> staging_;
};

}  // namespace

std::unique_ptr<Communicator> through_host(std::unique_ptr<Communicator> group, Device& device) {
  return std::make_unique<Staged>(std::move(group), device);
}

}  // namespace tlcoord
