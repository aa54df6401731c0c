#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <stop_token>
#include "common/rpc/access_file.h"
#include "proto/control.proto.h"
#include "proto/stacks.proto.h"

namespace tlcoord {

// The coordinator's client service. Errors are exceptions that fit the exit statuses. Once the coordinator
// has answered, later calls wait a minute for it to come back from a restart.
class Client {
 public:
  explicit Client(Access access);
  ~Client();

  // From now on calls wait for the coordinator without limit, and `on_outage` is called once for each outage.
  void outlast_outages(std::function<void()> on_outage);

  // A refusal is a JobError.
  v1::SubmitReply submit(const v1::Job& job, bool wait_for_workers, const v1::Launch& launch = {});
  v1::JobStatus signal(const std::string& job, int signal);
  void drain(const std::string& node, bool drained, bool is_forced = false, const std::string& reason = "");
  // Returns once the checks are over. No node stands for all.
  v1::NodeList check(const std::vector<std::string>& nodes);
  void remove_nodes(const std::vector<std::string>& nodes);
  // Sends the archive unless the coordinator has it. Returns whether it was sent.
  bool upload(const std::string& digest, std::string_view archive);

  // Sessions are not repeated if they are cut off. Both throw an Error then, or if they end with one.
  using Send = std::function<bool(const v1::SessionData&)>;
  using Take = std::function<void(const v1::SessionData&)>;
  // `feed` runs on another thread until it is asked to stop. Returns the command's exit status.
  int exec(const v1::SessionOrders& orders,
           const std::function<void(const Send&, const std::stop_token&)>& feed, const Take& take);
  void download(const v1::SessionOrders& orders, const Take& take);

  // `stop_signal` is for a program; 0 stands for SIGTERM.
  v1::JobStatus cancel(const std::string& job, int stop_signal = 0);
  v1::StackReport stacks(const std::string& job);
  v1::JobStatus status(const std::string& job);
  // Returns the final status.
  v1::JobStatus watch(const std::string& job, const std::function<void(const v1::JobStatus&)>& on_change);
  std::vector<v1::JobStatus> jobs(const v1::ListRequest& filter = {});
  v1::NodeList nodes();
  // Delivers each byte once, even across reconnections. `after_gap` is set where bytes were dropped.
  void logs(v1::LogsRequest request,
            const std::function<void(const v1::LogChunk&, bool after_gap)>& on_chunk);

 private:
  struct Connection;
  std::unique_ptr<Connection> connection_;
};

}  // namespace tlcoord
