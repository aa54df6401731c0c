#pragma once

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

}  // namespace tlcoord
