#include "worker/engine/comm/plug_in_backend.h"

#include <array>

#include <dlfcn.h>

#include "common/base/text.h"
#include "include/tlcoord/backend.h"
#include "worker/engine/comm/host_communicator.h"

namespace tlcoord {
namespace {

using ErrorText = std::array<char, TLCOORD_ERROR_BYTES + 1>;

const tlcoord_backend& load(const std::string& path, const std::string& node) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "tlcoord_open_backend") : nullptr;
  if (entry == nullptr) {
    throw InputError(
        "communication.backend does not load on {}: {}; give a library that is built against "
        "tlcoord/backend.h, at one path on every node",
        node, dlerror());
  }
  const tlcoord_backend* backend = reinterpret_cast<decltype(&tlcoord_open_backend)>(entry)();
  if (backend == nullptr || backend->version != TLCOORD_BACKEND_VERSION) {
    throw InputError(
        "communication.backend, {}, has interface version {}, and this release knows {}; build it against "
        "this release's tlcoord/backend.h",
        path, backend != nullptr ? backend->version : 0, TLCOORD_BACKEND_VERSION);
  }
  if (backend->join == nullptr || backend->exchange == nullptr || backend->leave == nullptr)
    throw InputError("communication.backend, {}, must give all of join, exchange and leave", path);
  return *backend;
}

// Lends the store to a plug-in. No exception may pass through its frames.
struct Rendezvous {
  static int share(void* context, const void* card, size_t bytes, void* all) {
    auto& self = *static_cast<Rendezvous*>(context);
    try {
      std::vector<std::string> keys;
      for (const int member : self.members)
        keys.push_back(fmt::format("{}/{}/{}", self.name, self.round, member));
      const std::string own = keys[place_of(self.endpoint.rank, self.members)];
      const KeyValues cards = self.store.exchange({{own, std::string(static_cast<const char*>(card), bytes)}},
                                                  keys, self.endpoint.timeout);
      for (size_t i = 0; i < keys.size(); ++i)
        cards.at(keys[i]).copy(static_cast<char*>(all) + i * bytes, bytes);
      ++self.round;
      return 0;
    } catch (const std::exception&) {
      self.error = std::current_exception();
      return 1;
    }
  }

  const Endpoint& endpoint;
  Store& store;
  const std::string& name;
  const std::vector<int>& members;
  int round = 0;
  std::exception_ptr error;
};

class PlugInCommunicator final : public HostCommunicator {
 public:
  PlugInCommunicator(const tlcoord_backend& backend, Rendezvous rendezvous)
      : HostCommunicator(rendezvous.name, place_of(rendezvous.endpoint.rank, rendezvous.members),
                         static_cast<int>(rendezvous.members.size()), rendezvous.endpoint.algorithm),
        backend_(backend) {
    const Endpoint& self = rendezvous.endpoint;
    const tlcoord_member member{
        rendezvous.name.c_str(), rank(),     size(), self.address.c_str(), self.timeout.count(),
        Rendezvous::share,       &rendezvous};
    ErrorText error{};
    group_ = backend.join(&member, error.data());
    if (rendezvous.error) std::rethrow_exception(rendezvous.error);
    if (group_ == nullptr)
      throw PeerError("the plug-in could not join the {} group: {}", rendezvous.name,
                      printable(error.data()));
  }

  ~PlugInCommunicator() override { backend_.leave(group_); }

 private:
  void transfer(const std::vector<Message>& messages) override {
    plain_.clear();
    for (const auto& [is_send, peer, tensor] : messages)
      plain_.push_back({tensor.data, static_cast<size_t>(tensor.bytes()), peer, is_send ? 1 : 0});
    ErrorText error{};
    if (backend_.exchange(group_, plain_.data(), plain_.size(), error.data()) != 0)
      throw Error("{}", printable(error.data()));
  }

  const tlcoord_backend& backend_;
  void* group_;
  std::vector<tlcoord_message> plain_;
};

}  // namespace

Connect plug_in_backend(const std::string& path, const Endpoint& self, Store& store) {
  return [&backend = load(path, self.node), self, &store](
             const std::string& name, const std::vector<int>& members,
             Communicator* /*parent*/) -> std::unique_ptr<Communicator> {
    if (members.size() == 1) return std::make_unique<Alone>();
    return std::make_unique<PlugInCommunicator>(backend, Rendezvous{self, store, name, members});
  };
}

}  // namespace tlcoord
