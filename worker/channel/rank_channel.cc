#include "worker/channel/rank_channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <span>

#include "common/base/frames.h"
#include "common/plan/snapshots.h"

namespace tlcoord {
namespace {

ssize_t read_with_descriptors(std::span<char> buffer, std::vector<Descriptor>& descriptors) {
  iovec data{buffer.data(), buffer.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxPassedDescriptors * sizeof(int))> control{};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  const ssize_t count = TEMP_FAILURE_RETRY(recvmsg(kChannelDescriptor, &message, MSG_CMSG_CLOEXEC));
  if (const cmsghdr* header = count > 0 ? CMSG_FIRSTHDR(&message) : nullptr) {
    const std::span passed(reinterpret_cast<const int*>(CMSG_DATA(header)),
                           (header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    for (const int fd : passed) descriptors.emplace_back(fd);
  }
  return count;
}

}  // namespace

std::vector<Descriptor> inherited_snapshot_files(const v1::SnapshotOrders& orders) {
  int count = orders.takes_snapshots() ? kSnapshotSlots : 0;
  for (const v1::ShardLocation& location : orders.resume_from()) count += location.inherited() != 0 ? 1 : 0;
  std::vector<Descriptor> files;
  for (int index = 0; index < count; ++index) files.emplace_back(kFirstSnapshotDescriptor + index);
  return files;
}

std::vector<Descriptor> take_over_logs(std::vector<Descriptor> passed) {
  dup2(passed.at(0).get(), STDOUT_FILENO);
  dup2(passed.at(1).get(), STDERR_FILENO);
  passed.erase(passed.begin(), passed.begin() + 2);
  return passed;
}

RankChannel::RankChannel(std::string_view program) {
  struct stat status {};
  if (fstat(kChannelDescriptor, &status) != 0 || !S_ISSOCK(status.st_mode))
    throw InputError("{} is started by tlworker; to run a job on this machine, use 'tlcoord run JOB.yaml'",
                     program);
}

void RankChannel::send(const v1::FromRank& message) {
  const std::string bytes = message.SerializeAsString();
  const std::lock_guard lock(sending_);
  if (is_open_ && !send_frame(kChannelDescriptor, bytes)) is_open_ = false;
}

std::optional<v1::ToRank> RankChannel::receive(std::optional<Milliseconds> timeout) {
  std::optional<std::string> frame;
  while (!(frame = take_frame(received_))) {
    pollfd channel{kChannelDescriptor, POLLIN, 0};
    const int wait = timeout ? static_cast<int>(std::min<int64_t>(timeout->count(), INT32_MAX)) : -1;
    if (!is_open_ || TEMP_FAILURE_RETRY(poll(&channel, 1, wait)) == 0) return std::nullopt;
    std::array<char, 65536> buffer;
    const ssize_t count = read_with_descriptors(buffer, descriptors_);
    is_open_ = count > 0;
    if (is_open_) received_.append(buffer.data(), count);
  }
  v1::ToRank message;
  if (!message.ParseFromString(*frame)) throw Error("the worker sent a message that cannot be read");
  return message;
}

}  // namespace tlcoord
