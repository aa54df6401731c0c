#include "coordinator/server/session_calls.h"

#include <thread>

#include "common/archive/archive.h"
#include "common/base/text.h"
#include "coordinator/server/rest.h"
#include "proto/job.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kTokenCheckPeriod{500};

v1::SessionData end_with(const std::string& error) {
  v1::SessionData data;
  data.mutable_end()->set_exit_code(kExitFailed);
  data.mutable_end()->set_error(error);
  return data;
}

bool is_wanted(const std::function<void()>& require_wanted) {
  try {
    require_wanted();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void serve_exec(const Services& services, const User& user, SessionStream& client,
                const std::function<void()>& require_wanted) {
  v1::SessionData first;
  if (!client.Read(&first)) return;
  const auto relay = [&](const Switchboard::Line& worker) {
    // The client closes its side once it has the end, or when it goes away.
    const std::jthread input([&] {
      for (v1::SessionData data; client.Read(&data);) worker.stream.Write(data);
      worker.context.TryCancel();
    });
    const std::jthread watchdog([&](const std::stop_token& stop) {
      while (rest(kTokenCheckPeriod, stop)) {
        if (!is_wanted(require_wanted)) worker.context.TryCancel();
      }
    });
    v1::SessionData data;
    while (!data.has_end() && worker.stream.Read(&data)) client.Write(data);
    if (data.has_end()) return;
    client.Write(
        end_with(is_wanted(require_wanted)
                     ? "the session was cut off, since the rank has ended or its worker is out of reach"
                     : "the session was cut off, since its token was revoked"));
  };
  services.switchboard.call(
      [&](Cluster& cluster, Effects& effects) { return cluster.open_exec(first.start(), user, effects); },
      relay);
}

void serve_download(const Services& services, const User& user, const v1::SessionOrders& request,
                    const std::function<void(const v1::SessionData&)>& send) {
  std::string id;
  std::vector<v1::JobFolder> folders;
  std::vector<std::string> missing;
  services.coordinator.read([&](const Cluster& cluster) {
    const Job& job = cluster.job_for(user, Right::kControl, request.attempt().job());
    id = job.id();
    if (!job.spec().has_upload())
      throw InputError(
          "{} was not submitted with upload, so its files are where it wrote them; its output is {}", id,
          job.spec().output());
    for (const auto* list : {&job.record().folders(), &job.record().stranded_folders()}) {
      for (const v1::JobFolder& folder : *list) {
        if (cluster.has_node(folder.node()) && cluster.is_connected(folder.node())) {
          folders.push_back(folder);
        } else if (!folder.node().empty()) {
          missing.push_back(folder.node());
        }
      }
    }
  });
  for (const v1::JobFolder& folder : folders) {
    v1::SessionData data;
    data.set_from_node(folder.node());
    send(data);
    services.switchboard.download(id, folder, request.download(), user, send);
  }
  if (!missing.empty())
    send(end_with(fmt::format("what {} wrote on {} is missing, since no worker is connected there", id,
                              join(missing, ", "))));
}

void serve_unpack(const Services& services, const v1::SessionOrders& request, SessionStream& worker) {
  fs::path archive;
  std::optional<v1::JobFolder> source;
  services.coordinator.change([&](Cluster& cluster, Time /*now*/, Effects& effects) {
    source = cluster.choose_folder_to_fetch(request, effects);
  });
  services.coordinator.read([&](const Cluster& cluster) {
    const Job& job = cluster.job(request.attempt().job());
    archive = services.uploads.path_of(job.record().owner(), job.spec().upload().digest());
  });
  const auto send = [&](const v1::SessionData& data) {
    if (!worker.Write(data)) throw Error("the worker has gone");
  };
  v1::SessionData end_of_part;
  end_of_part.set_ends_input(true);
  try {
    read_archive(MappedFile(archive).bytes(), [&](const v1::FilePiece& piece) {
      v1::SessionData data;
      *data.mutable_file() = piece;
      send(data);
    });
    send(end_of_part);
    const User coordinator{.name = "for " + request.unpack().node(), .role = UserRole::kAdmin};
    if (source) services.switchboard.download(request.attempt().job(), *source, {}, coordinator, send);
    send(end_of_part);
  } catch (const InputError& error) {  // after any other, the worker tries again
    send(end_with(printable(error.what())));
  }
}

}  // namespace tlcoord
