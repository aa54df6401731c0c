// A communication backend over plain TCP: a socket between every two members.
//
//   cc -O2 -shared -fPIC -I include examples/tcp_backend.c -o tcp_backend.so
//   tlcoord run examples/collectives.yaml --set communication.backend=$PWD/tcp_backend.so

#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <tlcoord/backend.h>
#include <unistd.h>

struct group {
  int size;
  int timeout_ms;
  int sockets[];  // by peer
};

struct card {
  struct sockaddr_storage address;
  socklen_t address_bytes;
  uint64_t password;  // keeps strangers from passing for a member
};

struct greeting {
  uint64_t password;
  int64_t rank;
};

static int fail(char* error, const char* action) {
  snprintf(error, TLCOORD_ERROR_BYTES, "cannot %s: %s", action, strerror(errno));
  return -1;
}

static int await(const struct group* group, struct pollfd* polled, size_t count) {
  int ready = 0;
  while ((ready = poll(polled, count, group->timeout_ms)) < 0 && errno == EINTR) continue;
  if (ready == 0) errno = ETIMEDOUT;
  return ready > 0 ? 0 : -1;
}

// Moves what it can without waiting. Returns the bytes, or -1.
static ssize_t advance(int socket, const struct tlcoord_message* message, size_t done) {
  char* data = (char*)message->data + done;
  const ssize_t moved = message->is_send
                            ? send(socket, data, message->bytes - done, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recv(socket, data, message->bytes - done, MSG_DONTWAIT);
  if (moved == 0) errno = ECONNRESET;
  if (moved > 0) return moved;
  return errno == EAGAIN || errno == EINTR ? 0 : -1;
}

static int exchange(void* state, const struct tlcoord_message* messages, size_t count, char* error) {
  const struct group* group = state;
  // A lane is one direction to one peer. Only its first unfinished message may move.
  const size_t lanes = 2 * (size_t)group->size;
  struct pollfd* polled = calloc(lanes, sizeof *polled);
  size_t* done = calloc(count, sizeof *done);
  int status = polled != NULL && done != NULL ? 0 : fail(error, "allocate");
  for (int is_waiting = 1; status == 0 && is_waiting;) {
    is_waiting = 0;
    for (size_t lane = 0; lane < lanes; ++lane) polled[lane].fd = -1;
    for (size_t i = 0; status == 0 && i < count; ++i) {
      struct pollfd* lane = &polled[2 * messages[i].peer + (messages[i].is_send ? 1 : 0)];
      if (done[i] == messages[i].bytes || lane->fd >= 0) continue;
      const ssize_t moved = advance(group->sockets[messages[i].peer], &messages[i], done[i]);
      if (moved < 0) {
        status = fail(error, "reach a peer");
      } else if ((done[i] += (size_t)moved) < messages[i].bytes) {
        *lane = (struct pollfd){group->sockets[messages[i].peer], messages[i].is_send ? POLLOUT : POLLIN, 0};
        is_waiting = 1;
      }
    }
    if (status == 0 && is_waiting && await(group, polled, lanes) != 0)
      status = fail(error, "hear from a peer");
  }
  free(polled);
  free(done);
  return status;
}

static void leave(void* state) {
  struct group* group = state;
  for (int peer = 0; peer < group->size; ++peer) {
    if (group->sockets[peer] >= 0) close(group->sockets[peer]);
  }
  free(group);
}

// Returns the socket, or -1.
static int start_listening(const char* address, struct card* own) {
  const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  struct addrinfo* found = NULL;
  errno = EADDRNOTAVAIL;
  if (getaddrinfo(address, "0", &hints, &found) != 0) return -1;
  int listener = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  own->address_bytes = sizeof own->address;
  if (listener >= 0 &&
      (bind(listener, found->ai_addr, found->ai_addrlen) != 0 || listen(listener, SOMAXCONN) != 0 ||
       getsockname(listener, (struct sockaddr*)&own->address, &own->address_bytes) != 0 ||
       getrandom(&own->password, sizeof own->password, 0) < 0)) {
    close(listener);
    listener = -1;
  }
  freeaddrinfo(found);
  return listener;
}

// Each member calls those before it, and is called by those after it.
static int connect_all(struct group* group, int rank, const struct card* cards, int listener) {
  for (int peer = 0; peer < rank; ++peer) {
    const struct greeting greeting = {cards[peer].password, rank};
    const int link = group->sockets[peer] =
        socket(cards[peer].address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (link < 0 ||
        connect(link, (const struct sockaddr*)&cards[peer].address, cards[peer].address_bytes) != 0 ||
        send(link, &greeting, sizeof greeting, MSG_NOSIGNAL) != sizeof greeting)
      return -1;
  }
  for (int missing = group->size - 1 - rank; missing > 0;) {
    if (await(group, &(struct pollfd){listener, POLLIN, 0}, 1) != 0) return -1;
    const int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (link < 0) return -1;
    struct greeting greeting;
    if (await(group, &(struct pollfd){link, POLLIN, 0}, 1) == 0 &&
        recv(link, &greeting, sizeof greeting, MSG_DONTWAIT) == sizeof greeting &&
        greeting.password == cards[rank].password && greeting.rank > rank && greeting.rank < group->size) {
      group->sockets[greeting.rank] = link;
      --missing;
    } else {
      close(link);
    }
  }
  for (int peer = 0; peer < group->size; ++peer) {
    if (peer != rank) setsockopt(group->sockets[peer], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  }
  return 0;
}

static void* join(const struct tlcoord_member* member, char* error) {
  struct group* group = malloc(sizeof *group + (size_t)member->size * sizeof(int));
  if (group == NULL) {
    fail(error, "allocate");
    return NULL;
  }
  group->size = member->size;
  group->timeout_ms = member->timeout_ms < INT_MAX ? (int)member->timeout_ms : INT_MAX;
  for (int peer = 0; peer < group->size; ++peer) group->sockets[peer] = -1;

  struct card own = {0};
  struct card* cards = calloc((size_t)member->size, sizeof *cards);
  const int listener = start_listening(member->address, &own);
  if (cards == NULL || listener < 0 || member->share(member->store, &own, sizeof own, cards) != 0 ||
      connect_all(group, member->rank, cards, listener) != 0) {
    fail(error, "connect to the others");
    leave(group);
    group = NULL;
  }
  if (listener >= 0) close(listener);
  free(cards);
  return group;
}

const struct tlcoord_backend* tlcoord_open_backend(void) {
  static const struct tlcoord_backend backend = {TLCOORD_BACKEND_VERSION, join, exchange, leave};
  return &backend;
}
