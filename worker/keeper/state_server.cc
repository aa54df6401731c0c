#include "worker/keeper/state_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/plan/mesh.h"
#include "common/plan/snapshots.h"
#include "proto/job.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/fault_tolerance.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;

// The client waits for each reply, so nothing follows a request's line. Empty once the client has gone.
std::string read_request(const File& connection) {
  std::string line;
  while (!line.ends_with('\n')) {
    std::array<char, 4096> buffer;
    const ssize_t count = TEMP_FAILURE_RETRY(read(connection.fd(), buffer.data(), buffer.size()));
    if (count <= 0) return "";
    line.append(buffer.data(), count);
  }
  return line;
}

// By which the program can open a file that has no name.
std::string path_to(const File& file) { return fmt::format("/proc/{}/fd/{}", getpid(), file.fd()); }

}  // namespace

std::shared_ptr<StateServer> StateServer::start(RankChannel& worker, const v1::RankStart& start,
                                                std::vector<Descriptor> files, const RankFolder& folder) {
  auto server = std::make_shared<StateServer>(worker, start, std::move(files));
  std::thread([server, listener = folder.listen_on("state")] {
    while (true) {
      Descriptor accepted(TEMP_FAILURE_RETRY(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)));
      if (!accepted.is_open()) return;
      File connection = File::adopt(std::move(accepted), "the program's socket");
      try {
        server->serve(connection);
      } catch (const FileError&) {
        continue;  // the program has ended
      }
    }
  }).detach();
  return server;
}

StateServer::StateServer(RankChannel& worker, const v1::RankStart& start, std::vector<Descriptor> files)
    : worker_(worker), start_(start), copier_(start, [&worker](const std::string& notice) {
        v1::FromRank message;
        message.set_notice(notice);
        worker.send(message);
      }) {
  for (Descriptor& file : files) files_.push_back(File::adopt(std::move(file), "a snapshot's memory"));
}

void StateServer::serve(File& connection) {
  for (std::string line = read_request(connection); !line.empty(); line = read_request(connection)) {
    Json reply = Json::object();
    try {
      const Json request = parse_json_object(line, "State's request");
      if (request.at("call") == "read") {
        send_part(request, connection);
      } else {
        reply["result"] = answer(request);
      }
    } catch (const std::exception& error) {
      reply["error"] = printable(error.what());
    }
    connection.write(reply.dump() + "\n");
  }
}

Json StateServer::answer(const Json& request) {
  const std::string call = request.at("call");
  if (call == "describe") return describe();
  if (call == "claim") return claim(request);
  if (call == "reserve") return reserve(request.at("bytes"));
  if (call == "label") {
    label(request);
  } else if (call == "release_shards") {  // or their memory would last as long as this attempt
    start_.mutable_snapshots()->clear_resume_from();
    while (std::ssize(files_) > (start_.snapshots().takes_snapshots() ? kSnapshotSlots : 0))
      files_.pop_back();
  } else if (call == "require_claim") {
    claim_.value().require_current();
  } else {
    throw Error("the keeper has no call '{}'; the Python package is of another release", call);
  }
  return nullptr;
}

Json StateServer::describe() const {
  if (start_.job().has_upload() && start_.node_count() > 1 &&
      is_within(start_.job().output(), start_.job().command().workdir())) {
    throw InputError(
        "State's checkpoints need an output that all nodes share, and each node has its own copy of an "
        "uploaded folder; set output to a shared folder outside the workdir");
  }
  const v1::FaultTolerance& tolerance = start_.job().fault_tolerance();
  Json slots = Json::array();
  for (int slot = 0; slot < kSnapshotSlots && start_.snapshots().takes_snapshots(); ++slot)
    slots.push_back(path_to(files_.at(slot)));
  Json shards = Json::array();
  for (const v1::ShardLocation& location : start_.snapshots().resume_from()) {
    const int index = location.inherited() - kFirstSnapshotDescriptor;
    shards.push_back(
        {{"rank", location.shard().rank()}, {"path", index >= 0 ? path_to(files_.at(index)) : ""}});
  }
  return {{"output", start_.job().output()},
          {"checkpoint_every_steps", tolerance.checkpoint_every_steps()},
          {"checkpoint_every_seconds", to_seconds(Milliseconds(tolerance.checkpoint_every_ms()))},
          {"keep_checkpoints", tolerance.keep_checkpoints()},
          {"snapshot_every_steps", tolerance.snapshot_every_steps()},
          {"slots", slots},
          {"shards", shards}};
}

// Rank 0 takes a generation, and the other ranks pass its answer back in, to check that they see it.
Json StateServer::claim(const Json& request) {
  const std::string& output = start_.job().output();
  const uint64_t nonce = request.value("nonce", checksum(random_hex(1)));
  if (request.contains("generation")) {
    claim_.emplace(output, start_.attempt(), request.at("generation").get<int64_t>(), nonce);
    if (!claim_->is_visible_here()) {
      throw InputError(
          "{} on {} is not the same folder as rank 0's; put output on a file system that all nodes share",
          output, start_.node());
    }
  } else {
    claim_.emplace(output, start_.attempt(), nonce);
  }
  return {{"generation", claim_->number()}, {"nonce", nonce}};
}

v1::SnapshotShard StateServer::own_shard() const {
  v1::SnapshotShard shard;
  *shard.mutable_attempt() = start_.attempt();
  shard.set_rank(start_.rank());
  shard.set_model_shard(start_.rank());
  shard.set_model_shards(Mesh::of(start_.plan()).size());
  shard.set_parts(1);
  return shard;
}

bool StateServer::reserve(int64_t bytes) {
  v1::FromRank message;
  *message.mutable_snapshot_reservation() = own_shard();
  message.mutable_snapshot_reservation()->set_bytes(bytes);
  std::unique_lock lock(mutex_);
  verdict_.reset();
  worker_.send(message);
  has_verdict_.wait(lock, [&] { return verdict_.has_value(); });
  return *verdict_;
}

void StateServer::take_verdict(bool is_reserved) {
  const std::lock_guard lock(mutex_);
  verdict_ = is_reserved;
  has_verdict_.notify_one();
}

// Step 0 withdraws the slot before it is written. Any other step returns once the second copy has been sent.
void StateServer::label(const Json& request) {
  v1::FromRank message;
  v1::SnapshotShard& shard = *message.mutable_snapshot() = own_shard();
  shard.set_slot(request.at("slot"));
  shard.set_step(request.at("step"));
  const File& slot = files_.at(shard.slot());
  shard.set_bytes(slot.size());
  worker_.send(message);
  if (shard.step() > 0) copier_.copy(shard, slot);
}

// Each block follows a line that gives its size.
void StateServer::send_part(const Json& request, File& connection) {
  for (const v1::ShardLocation& location : start_.snapshots().resume_from()) {
    if (request.at("rank") != location.shard().rank()) continue;
    const auto holder = holders_.try_emplace(location.holder().node(), location.holder(),
                                             start_.attempt().job(), start_.snapshots().key());
    holder.first->second.fetch(location.shard(), {request.at("begin"), request.at("end")}, kBlockBytes,
                               [&](std::string_view block) {
                                 connection.write(Json{{"block", block.size()}}.dump() + "\n");
                                 connection.write(block);
                               });
    return;
  }
  throw Error("the snapshot has no shard of rank {}", request.at("rank").dump());
}

}  // namespace tlcoord
