#include "worker/daemon/session_relay.h"

#include <sys/socket.h>

#include <atomic>
#include <thread>

#include "common/base/frames.h"
#include "common/rpc/channel.h"
#include "proto/rank.proto.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

using Stream = grpc::ClientReaderWriter<v1::SessionData, v1::SessionData>;

}  // namespace

class SessionRelay::Threads {
 public:
  Threads(Access access, const v1::SessionOrders& orders, v1::SessionData first, Descriptor socket)
      : socket_(std::move(socket)) {
    reload_token(access);
    context_ = call_context(access, std::nullopt);
    thread_ = std::jthread([this, access = std::move(access), orders, first = std::move(first)] {
      const auto stub = v1::WorkerService::NewStub(open_channel(access));
      relay(*stub->Relay(context_.get()), orders, first);
      is_done_ = true;
    });
  }

  ~Threads() {
    context_->TryCancel();
    shutdown(socket_.get(), SHUT_RDWR);
  }

  bool is_done() const { return is_done_; }

 private:
  void relay(Stream& stream, const v1::SessionOrders& orders, const v1::SessionData& first) {
    v1::SessionData data;
    *data.mutable_start() = orders;
    stream.Write(data);
    if (first.has_end()) stream.Write(first);  // no process could be started
    std::jthread output([&] { pass_on_output(stream); });
    send_to_process(first);
    while (stream.Read(&data)) send_to_process(data);
    shutdown(socket_.get(), SHUT_WR);
    output.join();
    stream.Finish();
  }

  void send_to_process(const v1::SessionData& data) const {
    v1::ToRank message;
    *message.mutable_session() = data;
    send_frame(socket_.get(), message.SerializeAsString());
  }

  void pass_on_output(Stream& stream) const {
    std::string received;
    try {
      while (const std::optional<std::string> frame = read_frame(socket_.get(), received)) {
        if (v1::FromRank message; message.ParseFromString(*frame)) stream.Write(message.session());
      }
    } catch (const Error&) {
      shutdown(socket_.get(), SHUT_RDWR);  // a frame was over the limit
    }
    stream.WritesDone();
  }

  Descriptor socket_;
  std::unique_ptr<grpc::ClientContext> context_;
  std::atomic<bool> is_done_ = false;
  std::jthread thread_;
};

SessionRelay::SessionRelay(Access access, const v1::SessionOrders& orders, v1::SessionData first,
                           Descriptor socket)
    : threads_(std::make_unique<Threads>(std::move(access), orders, std::move(first), std::move(socket))) {}
SessionRelay::~SessionRelay() = default;

bool SessionRelay::is_done() const { return threads_->is_done(); }

}  // namespace tlcoord
