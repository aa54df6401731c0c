#include "worker/daemon/rank_process.h"

#include <sys/socket.h>

#include <array>

#include "common/base/frames.h"
#include "common/base/host.h"
#include "common/base/log_file.h"
#include "common/base/process_table.h"
#include "common/base/text.h"
#include "common/plan/snapshots.h"
#include "common/rpc/resolver.h"
#include "common/service/service_manager.h"
#include "common/spec/task.h"
#include "proto/errand.proto.h"
#include "proto/job.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kTailBytes = 2048;

Environment environment_for(const v1::RankStart& start) {
  Environment environment = inherited_environment();
  // A keeper applies the job's variables itself, to its program alone.
  if (!task_of(start.job()).runs_user_program) {
    // OpenMP's idle threads spin for milliseconds by default, which starves Gloo's thread and other ranks.
    environment.emplace("GOMP_SPINCOUNT", "20000");
    for (const auto& variable : start.job().env()) environment[variable.first] = variable.second;
  }
  if (start.job().command().all_gpus()) return environment;
  // A rank sees its neighbours' GPUs too, so that NCCL can reach them directly.
  environment["CUDA_VISIBLE_DEVICES"] = join({start.gpus().begin(), start.gpus().end()}, ",");
  if (!start.gpus().empty()) environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID";  // as NVML numbers them
  return environment;
}

// Binds a rank to its GPU's NUMA node, so that its pinned memory is close to the GPU. Returns no CPUs if the
// worker has too few on that NUMA node for all the ranks whose GPUs are there.
std::vector<int> cpus_for(const v1::RankStart& start, const std::vector<Gpu>& gpus_of_node) {
  if (start.gpus().empty()) return {};
  const auto own = std::ranges::find(gpus_of_node, start.gpus(start.local_rank()), &Gpu::selector);
  TL_ASSERT(own != gpus_of_node.end());
  const int64_t neighbours = std::ranges::count(gpus_of_node, own->near_cpus, &Gpu::near_cpus);
  return std::ssize(own->near_cpus) >= neighbours * start.threads() ? own->near_cpus : std::vector<int>();
}

// Returns how many of the bytes it has sent, or -1.
ssize_t send_with_descriptors(const Descriptor& socket, std::string& bytes,
                              const std::vector<int>& descriptors) {
  const size_t size = descriptors.size() * sizeof(int);
  iovec data{bytes.data(), bytes.size()};
  std::vector<char> control(CMSG_SPACE(size));
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  cmsghdr& header = *CMSG_FIRSTHDR(&message);
  header.cmsg_len = CMSG_LEN(size);
  header.cmsg_level = SOL_SOCKET;
  header.cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(&header), descriptors.data(), size);
  return sendmsg(socket.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// Of the snapshot that the rank resumes from, as far as it can map that.
int64_t resumed_bytes(const v1::RankStart& start) {
  int64_t bytes = 0;
  for (const v1::ShardLocation& location : start.snapshots().resume_from())
    bytes += location.inherited() != 0 ? location.shard().bytes() : 0;
  return bytes;
}

// Of the engine, for its snapshots and for the copy that a checkpoint is written from.
int64_t state_copy_bytes(const v1::RankStart& start) {
  if (!task_of(start.job()).trains) return 0;
  const StateCopies copies = state_copies_on(start.plan(), {start.rank(), start.rank() + 1});
  return copies.staging + copies.snapshots;
}

}  // namespace

Environment inherited_environment() {
  Environment environment = current_environment();
  // Remove the variables that point to the worker's credentials or its service manager.
  for (const char* name : {"TLCOORD_CONFIG", "CREDENTIALS_DIRECTORY"}) environment.erase(name);
  for (const char* name : kServiceManagerVariables) environment.erase(name);
  forget_resolver_choice(environment);
  return environment;
}

Descriptor spawn_with_channel(Launch launch, pid_t& pid) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error("cannot make a socket: {}", errno_text());
  Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  launch.channel = theirs.get();
  pid = spawn(launch);
  return ours;
}

RankProcess::RankProcess(const v1::RankStart& start, Custody& custody, File log, std::optional<File> errors,
                         const std::vector<SharedFile>& snapshots, const std::vector<Gpu>& gpus_of_node)
    : log_(std::move(log)),
      errors_(std::move(errors)),
      memory_bytes_(start.job().resources().memory_bytes()),
      resumed_bytes_(resumed_bytes(start)) {
  if (memory_bytes_ > 0) {
    cgroup_ = custody.make_cgroup_for_rank();
    allow_snapshots(state_copy_bytes(start));
  }
  surroundings_.set_workdir(is_keeper() ? start.job().command().workdir() : start.job().output());
  v1::ToRank first;
  *first.mutable_start() = start;
  launch({.arguments = {sibling_program(is_keeper() ? "tlkeeper" : "tlrank")},
          .environment = environment_for(start),
          .cpus = cpus_for(start, gpus_of_node),
          .input = is_keeper() ? custody.programs_input() : -1},
         custody, start.job().unix_user(), snapshots, first);
}

RankProcess::RankProcess(const v1::Errand& errand, const Custody& custody,
                         const std::vector<SharedFile>& snapshots)
    : log_(File::in_memory("the errand's log")) {
  v1::ToRank first;
  *first.mutable_errand() = errand;
  launch({.arguments = {sibling_program("tlrank"),
                        errand.has_check()     ? "check"
                        : errand.has_prepare() ? "prepare"
                                               : "save",
                        errand.id().job()},
          .environment = inherited_environment()},
         custody, errand.job().unix_user(), snapshots, first);
}

void RankProcess::launch(Launch launch, const Custody& custody, const std::string& unix_user,
                         const std::vector<SharedFile>& snapshots, const v1::ToRank& first) {
  launch.output = log_.fd();
  launch.errors = errors_ ? errors_->fd() : log_.fd();
  if (cgroup_) launch.cgroup = cgroup_->members();
  for (const SharedFile& file : snapshots) launch.more.push_back(file->fd());
  custody.enrol(launch, unix_user);
  for (std::string& entry : is_keeper() ? std::vector<std::string>() : entries_of(launch.environment))
    surroundings_.add_environment(std::move(entry));
  socket_ = spawn_with_channel(std::move(launch), pid_);
  send(first);
}

bool RankProcess::is_suspended() const {
  return tlcoord::is_suspended(pid_) || (program_pid_ != 0 && tlcoord::is_suspended(program_pid_));
}

int64_t RankProcess::resident_bytes() const {
  return tlcoord::resident_bytes(program_pid_ != 0 ? program_pid_ : pid_);
}

void RankProcess::allow_snapshots(int64_t bytes) {
  snapshot_bytes_ = bytes;
  if (cgroup_) cgroup_->limit_memory(memory_limit());
}

int64_t RankProcess::memory_use() const {
  if (cgroup_) return cgroup_->has_passed_limit() ? INT64_MAX : 0;
  return is_keeper() ? reported_memory_use_ : tlcoord::memory_use(pid_);
}

void RankProcess::describe_surroundings(v1::ExecOrders& orders, Launch& launch) const {
  if (surroundings_.environment().empty()) throw Error("the rank has not started yet");
  *orders.mutable_environment() = surroundings_.environment();
  orders.set_workdir(surroundings_.workdir());
  orders.clear_memory_bytes();
  if (cgroup_) {
    launch.cgroup = cgroup_->members();
  } else {
    orders.set_memory_bytes(memory_bytes_);
  }
}

bool RankProcess::try_promote(const v1::RankStart& start, File& log, std::optional<File>& errors,
                              const std::vector<SharedFile>& snapshots) {
  std::vector<int> descriptors = {log.fd(), errors ? errors->fd() : log.fd()};
  for (const SharedFile& file : snapshots) descriptors.push_back(file->fd());
  v1::ToRank message;
  *message.mutable_start() = start;
  unsent_ += make_frame(message.SerializeAsString());
  const ssize_t sent = send_with_descriptors(socket_, unsent_, descriptors);
  if (sent <= 0) return false;
  unsent_.erase(0, sent);
  log_ = std::move(log);
  errors_ = std::move(errors);
  survivor_.reset();
  resumed_bytes_ = resumed_bytes(start);
  allow_snapshots(state_copy_bytes(start));
  return true;
}

void RankProcess::stop(const v1::Stop& order) {
  // The engine gets the message too, since a survivor ignores the signal until it has read its next start.
  v1::ToRank message;
  *message.mutable_stop() = order;
  if (is_keeper() || order.signal() != SIGKILL) send(message);
  if (!is_keeper()) kill(-pid_, order.signal());
  kill(pid_, SIGCONT);  // a suspended process cannot handle the signal
}

void RankProcess::pass_on(int signal) {
  if (!is_keeper()) {
    kill(pid_, signal);
    return;
  }
  v1::ToRank order;
  order.set_user_signal(signal);
  send(order);
}

pollfd RankProcess::interest() const {
  return {socket_.get(), static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

void RankProcess::send(const v1::ToRank& message) {
  unsent_ += make_frame(message.SerializeAsString());
  flush();
}

void RankProcess::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, sent);
}

std::vector<v1::FromRank> RankProcess::pump() {
  flush();
  std::array<char, 16384> buffer;
  while (socket_.is_open()) {
    const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count > 0) received_.append(buffer.data(), count);
    if (count <= 0) socket_ = Descriptor();
  }
  std::vector<v1::FromRank> messages;
  try {
    while (const auto frame = take_frame(received_)) {
      if (!messages.emplace_back().ParseFromString(*frame)) throw Error("a message cannot be read");
      if (messages.back().has_program_pid()) program_pid_ = messages.back().program_pid();
      if (messages.back().has_survivor() && !is_keeper()) survivor_ = messages.back().survivor();
      if (messages.back().has_memory_use()) reported_memory_use_ = messages.back().memory_use();
      if (messages.back().has_environment())
        *surroundings_.mutable_environment() = messages.back().environment().entries();
      if (messages.back().has_program_end()) {
        end_ = messages.back().program_end();
        messages.pop_back();
      }
    }
  } catch (const Error& error) {
    messages.assign(1, {});
    messages[0].mutable_exit_reason()->set_message(
        fmt::format("the rank broke the protocol with its worker: {}", error.what()));
    received_.clear();
    socket_ = Descriptor();
  }
  return messages;
}

v1::RankExit RankProcess::describe(const ChildExit& exit) const {
  v1::RankExit description;
  description.set_code(exit.code);
  description.set_signal(exit.signal);
  description.set_log_bytes(log_.size());
  if (errors_) description.set_error_log_bytes(errors_->size());
  if (end_) {
    description.set_code(end_->code());
    description.set_signal(end_->outlived_grace() ? SIGKILL : end_->signal());
    description.set_killed_by_worker(end_->was_stopped());
    description.set_log_tail(end_->traceback());
    description.set_blames_peer(end_->blames_peer());
    description.set_timed_out(end_->timed_out());
    description.set_lost_port(end_->lost_port());
    description.set_was_failing(end_->was_failing());
  } else if (exit.code != 0 || exit.signal != 0) {
    description.set_log_tail(tail_of_log(errors_ ? errors_->fd() : log_.fd(), kTailBytes));
  }
  return description;
}

}  // namespace tlcoord
