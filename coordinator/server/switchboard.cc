#include "coordinator/server/switchboard.h"

#include "common/base/error.h"

namespace tlcoord {
namespace {

constexpr std::chrono::seconds kWaitForWorker{15};

}  // namespace

void Switchboard::call(const Open& open, const std::function<void(const Line&)>& talk) {
  int64_t id = 0;
  coordinator_.change([&](Cluster& cluster, Time /*now*/, Effects& effects) {
    id = open(cluster, effects);
    const std::lock_guard lock(mutex_);
    lines_[id] = nullptr;
  });
  const auto hang_up = [&] {
    coordinator_.change(
        [&](Cluster& cluster, Time /*now*/, Effects& effects) { cluster.close_session(id, effects); });
    const std::lock_guard lock(mutex_);
    lines_.erase(id);
    changed_.notify_all();
  };
  try {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kWaitForWorker, [&] { return lines_.at(id) != nullptr; }))
      throw Error("the worker does not answer");
    const Line& line = *lines_.at(id);
    lock.unlock();
    talk(line);
  } catch (...) {
    hang_up();
    throw;
  }
  hang_up();
}

void Switchboard::answer(int64_t id, const Line& line) {
  std::unique_lock lock(mutex_);
  if (!lines_.contains(id) || lines_.at(id) != nullptr) throw InputError("the session is over");
  lines_[id] = &line;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !lines_.contains(id); });
}

void Switchboard::download(const std::string& job, const v1::JobFolder& folder,
                           const v1::DownloadOrders& orders, const User& user,
                           const std::function<void(const v1::SessionData&)>& send) {
  call([&](Cluster& cluster,
           Effects& effects) { return cluster.open_download(job, folder, orders, user, effects); },
       [&](const Line& worker) {
         for (v1::SessionData data; worker.stream.Read(&data);) {
           if (data.has_file() || data.has_notice()) send(data);
           if (!data.end().error().empty()) throw InputError("on {}: {}", folder.node(), data.end().error());
           if (data.has_end()) return;
         }
         throw Error("the connection to the worker on {} broke", folder.node());
       });
}

}  // namespace tlcoord
