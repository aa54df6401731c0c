#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace tlcoord {

// Any failure with a message meant for the user.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// A file, setting or flag that cannot work. Trying again would not help.
class InputError : public Error {
 public:
  using Error::Error;
};

// An InputError that one job key causes, so that a client can point at its line.
class JobError : public InputError {
 public:
  template <typename... Args>
  JobError(std::string key, fmt::format_string<Args...> format, Args&&... args)
      : InputError(format, std::forward<Args>(args)...), key_(std::move(key)) {}

  const std::string& key() const { return key_; }

 private:
  std::string key_;
};

// The coordinator cannot be reached, or refused the credentials.
class AccessError : public Error {
 public:
  using Error::Error;
};

// The credentials are good, but do not allow this.
class DeniedError : public AccessError {
 public:
  using AccessError::AccessError;
};

// The exit status of every program.
enum ExitStatus : int { kExitOk = 0, kExitFailed = 1, kExitBadInput = 2, kExitNoAccess = 3 };

ExitStatus exit_status_for(const std::exception& error);

// The text of the current errno.
std::string errno_text();

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace tlcoord

// Checks one of our own invariants, in every build.
#define TL_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::tlcoord::assertion_failed(#condition, __FILE__, __LINE__))
