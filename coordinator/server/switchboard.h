#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include <grpcpp/impl/codegen/proto_utils.h>
#include "coordinator/server/coordinator.h"
#include "proto/session.proto.h"

namespace tlcoord {

using SessionStream = grpc::ServerReaderWriter<v1::SessionData, v1::SessionData>;

// Brings the call that opens a session together with the call that the worker then makes for it.
class Switchboard {
 public:
  // A worker's call.
  struct Line {
    grpc::ServerContext& context;
    SessionStream& stream;
  };
  using Open = std::function<int64_t(Cluster&, Effects&)>;

  explicit Switchboard(Coordinator& coordinator) : coordinator_(coordinator) {}

  // Opens a session, waits for the worker, hands its line to `talk`, and closes the session.
  void call(const Open& open, const std::function<void(const Line&)>& talk);
  // Returns once the session is over.
  void answer(int64_t id, const Line& line);

  // Passes on the files that an uploaded job wrote in that folder. Throws an Error unless all have come.
  void download(const std::string& job, const v1::JobFolder& folder, const v1::DownloadOrders& orders,
                const User& user, const std::function<void(const v1::SessionData&)>& send);

 private:
  Coordinator& coordinator_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int64_t, const Line*> lines_;  // of the open sessions; null until the worker has answered
};

}  // namespace tlcoord
