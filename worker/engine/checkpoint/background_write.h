#pragma once

#include <functional>
#include <future>

namespace tlcoord {

template <typename T>
bool is_pending(const std::future<T>& future) {
  return future.valid() && future.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

// Work on a thread of its own that first copies the training state and then does something slow with the
// copy.
template <typename Result>
class BackgroundWrite {
 public:
  using Copied = std::function<void()>;

  // `work` calls its argument once it no longer reads the state.
  void start(std::function<Result(const Copied&)> work) {
    std::promise<void> copying;
    copied_ = copying.get_future();
    result_ =
        std::async(std::launch::async, [work = std::move(work), copying = std::move(copying)]() mutable {
          std::promise<void> promise = std::move(copying);  // so that an error also ends the wait
          return work([&] { promise.set_value(); });
        });
  }

  bool is_copying() const { return is_pending(copied_); }
  bool is_running() const { return is_pending(result_); }
  bool is_started() const { return result_.valid(); }  // and not yet finished by the caller

  void await_copy() const {
    if (copied_.valid()) copied_.wait();
  }
  Result finish() { return result_.get(); }

 private:
  std::future<void> copied_;
  std::future<Result> result_;
};

}  // namespace tlcoord
