#pragma once

#include <google/protobuf/message_lite.h>

#include <functional>
#include <memory>

#include <optional>
#include <stop_token>
#include "common/base/address.h"
#include "common/base/arithmetic.h"
#include "common/base/files.h"

struct ssl_st;

namespace tlcoord {

// TLS 1.3 over TCP, under a key that both sides already have. Each call throws an Error if the other side
// leaves, or is silent for five seconds.
class SecureStream {
 public:
  // Returns the key that goes with a name, or "".
  using KeyOf = std::function<std::string(const std::string& name)>;

  // Once `abort` is requested, calls throw instead of waiting.
  SecureStream(const HostPort& server, std::string name, const std::string& key,
               const std::stop_token& abort = {});
  // The server's side. The socket stays the caller's.
  SecureStream(int socket, KeyOf key_of);
  SecureStream(const SecureStream&) = delete;
  SecureStream& operator=(const SecureStream&) = delete;

  const std::string& name() const { return name_; }  // that the key goes with

  // Waits for the other side to send or to leave, however long that takes.
  void await_data();

  void send(const google::protobuf::MessageLite& message);
  void receive(google::protobuf::MessageLite& message);
  void send(const File& from, Range part);
  void send(std::string_view bytes);
  void receive(char* to, int64_t bytes);

 private:
  void shake_hands(int socket, bool is_server);

  void persist(const std::function<int()>& call);

  std::string name_;
  KeyOf key_of_;
  Descriptor own_socket_;
  std::optional<std::stop_callback<std::function<void()>>> on_abort_;
  std::shared_ptr<ssl_st> tls_;
};

}  // namespace tlcoord
