// The interface of a communication backend. A job names its library in `communication.backend`.
//
// A backend only moves bytes between the members of a group. tlcoord makes every collective of that, and on
// GPUs copies through host memory. Calls for one group never overlap, but may come from different threads;
// those for different groups may overlap. A library of any version that was ever released keeps working.

#ifndef TLCOORD_BACKEND_H
#define TLCOORD_BACKEND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TLCOORD_BACKEND_VERSION 1
#define TLCOORD_ERROR_BYTES 512  // the room behind each `error`, for a message to the user

// Valid only during `join`.
struct tlcoord_member {
  const char* group;  // such as "dp"; for messages
  int rank;
  int size;             // 2 or more
  const char* address;  // an IP address of this node that the others can reach
  int64_t timeout_ms;   // after which any wait should fail
  // Gives `card` to every member, and fills `all` with each one's by rank. All call it alike, with up to
  // 1,024 bytes. Returns 0 on success.
  int (*share)(void* store, const void* card, size_t bytes, void* all);
  void* store;
};

struct tlcoord_message {
  void* data;
  size_t bytes;  // not 0, and the same at both ends
  int peer;      // its rank
  int is_send;
};

struct tlcoord_backend {
  uint32_t version;  // TLCOORD_BACKEND_VERSION
  // Returns the group's state, or NULL. All members are joining this group at the time.
  void* (*join)(const struct tlcoord_member* member, char* error);
  // Starts all messages together, and returns 0 once they are done. They have no tags, and pair up in order
  // for each peer and direction. A failure ends the attempt, and the job restarts.
  int (*exchange)(void* group, const struct tlcoord_message* messages, size_t count, char* error);
  // A process may also end without it.
  void (*leave)(void* group);
};

// The library's one entry point.
__attribute__((visibility("default"))) const struct tlcoord_backend* tlcoord_open_backend(void);

#ifdef __cplusplus
}
#endif

#endif
