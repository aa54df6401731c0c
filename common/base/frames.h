#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/files.h"

// Messages on a byte stream, each after its length in four bytes.
namespace tlcoord {

inline constexpr uint32_t kMaxFrameBytes = 64 << 20;

inline std::string make_frame(const std::string& message) {
  const auto length = static_cast<uint32_t>(message.size());
  return std::string(bytes_of(&length, 1)) + message;
}

// Removes the first message from `received`, if all of it is there.
inline std::optional<std::string> take_frame(std::string& received) {
  uint32_t length = 0;
  if (received.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, received.data(), sizeof length);
  if (length > kMaxFrameBytes)
    throw Error("a message of {} bytes is over the limit of {}", length, kMaxFrameBytes);
  if (received.size() < sizeof length + length) return std::nullopt;
  std::string message = received.substr(sizeof length, length);
  received.erase(0, sizeof length + length);
  return message;
}

// Blocks until all of it is sent. Returns false if the peer has gone.
inline bool send_frame(int socket, const std::string& message) {
  const std::string frame = make_frame(message);
  for (std::string_view rest = frame; !rest.empty();) {
    const ssize_t count = TEMP_FAILURE_RETRY(send(socket, rest.data(), rest.size(), MSG_NOSIGNAL));
    if (count < 0) return false;
    rest.remove_prefix(count);
  }
  return true;
}

// Blocks for the next message, and keeps what came after it in `received`. Nothing once the peer has gone.
inline std::optional<std::string> read_frame(int socket, std::string& received) {
  std::array<char, 1 << 16> buffer;
  while (true) {
    if (std::optional<std::string> frame = take_frame(received)) return frame;
    const ssize_t count = TEMP_FAILURE_RETRY(read(socket, buffer.data(), buffer.size()));
    if (count <= 0) return std::nullopt;
    received.append(buffer.data(), count);
  }
}

}  // namespace tlcoord
