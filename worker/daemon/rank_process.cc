#include "worker/daemon/rank_process.h"

#include <sys/socket.h>

#include <array>

#include "common/base/frames.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int64_t kTailBytes = 2048;

Environment environment_for(const v1::RankStart& start) {
  Environment environment = current_environment();
  // OpenMP's idle threads spin for milliseconds by default, which starves Gloo's thread and other ranks.
  environment.emplace("GOMP_SPINCOUNT", "20000");
  for (const auto& variable : start.job().env()) environment[variable.first] = variable.second;
  // A rank sees its neighbours' GPUs too, so that NCCL can reach them directly.
  environment["CUDA_VISIBLE_DEVICES"] = join({start.gpu_uuids().begin(), start.gpu_uuids().end()}, ",");
  return environment;
}

}  // namespace

RankProcess::RankProcess(const fs::path& program, const v1::RankStart& start, File log)
    : log_(std::move(log)) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error("cannot make a socket for the rank: {}", errno_text());
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  pid_ = spawn({.arguments = {program},
                .environment = environment_for(start),
                .output = log_.fd(),
                .errors = log_.fd(),
                .channel = theirs.get()});
  v1::ToRank message;
  *message.mutable_start() = start;
  send(message);
}

void RankProcess::signal(int number) const { kill(-pid_, number); }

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
    }
  } catch (const Error& error) {
    messages.assign(1, {});
    messages[0].mutable_farewell()->set_message(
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
  if (exit.code != 0 || exit.signal != 0) {
    const int64_t begin = std::max<int64_t>(0, log_.size() - kTailBytes);
    const std::string tail = log_.read_at(begin, kTailBytes);
    description.set_log_tail(
        printable(trim(std::string_view(tail).substr(begin == 0 ? 0 : tail.find('\n') + 1))));
  }
  return description;
}

}  // namespace tlcoord
