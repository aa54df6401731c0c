#include "worker/engine/runtime/timeline.h"

#include "worker/engine/comm/forwarding.h"

namespace tlcoord {
namespace {

class RecordedCommunicator final : public Forwarding {
 public:
  RecordedCommunicator(std::unique_ptr<Communicator> group, std::string name, Timeline& timeline)
      : Forwarding(std::move(group)), name_(std::move(name)), timeline_(timeline) {}

  void all_reduce(Tensor tensor, Reduction reduction, Stream& stream) override {
    record(stream, "all-reduce", tensor.bytes(), [&] { group().all_reduce(tensor, reduction, stream); });
  }
  void reduce_scatter(Tensor tensor, Reduction reduction, Stream& stream) override {
    record(stream, "reduce-scatter", tensor.bytes(),
           [&] { group().reduce_scatter(tensor, reduction, stream); });
  }
  void all_gather(Tensor tensor, Stream& stream) override {
    record(stream, "all-gather", tensor.bytes() / size(), [&] { group().all_gather(tensor, stream); });
  }
  void broadcast(Tensor tensor, int root, Stream& stream) override {
    record(stream, "broadcast", tensor.bytes(), [&] { group().broadcast(tensor, root, stream); });
  }
  void barrier(Stream& stream) override {
    record(stream, "barrier", 0, [&] { group().barrier(stream); });
  }
  void exchange(std::vector<Message> messages, Stream& stream) override {
    record(stream, "transfer", bytes_in(messages), [&] { group().exchange(std::move(messages), stream); });
  }

  void all_to_all_v(const std::vector<MemberPart>& outgoing, const std::vector<MemberPart>& incoming,
                    Stream& stream) override {
    int64_t bytes = 0;
    for (const MemberPart& part : outgoing) bytes += part.member != rank() ? part.tensor.bytes() : 0;
    record(stream, "all-to-all", bytes, [&] { group().all_to_all_v(outgoing, incoming, stream); });
  }

 private:
  template <typename Call>
  void record(Stream& stream, const char* what, int64_t bytes, Call call) {
    if (timeline_.is_recording()) {
      timeline_.communicate(stream, name_ + " " + what, bytes, call);
    } else {
      call();
    }
  }

  std::string name_;
  Timeline& timeline_;
};

}  // namespace

void Timeline::stop() {
  compute("");
  step_ = 0;
}

Timeline::Track Timeline::communication_track_of(const Stream& stream) const {
  if (&stream == &device_.compute_stream()) return Track::kCommunication;
  return &stream == &device_.tp_stream() ? Track::kOverlappedTp : Track::kOverlapped;
}

void Timeline::turn_to(Stream& stream, Work work) {
  if (!is_recording()) return;
  work.step = step_;
  turns_of(stream).push_back({stream.mark(), std::move(work)});
}

void Timeline::communicate(Stream& stream, std::string name, int64_t bytes,
                           const std::function<void()>& call) {
  Work before = turns_of(stream).empty() ? Work() : turns_of(stream).back().work;

  turn_to(stream, {.name = std::move(name), .track = communication_track_of(stream), .bytes = bytes});
  call();
  turn_to(stream, std::move(before));
}

std::vector<Timeline::Slice> Timeline::take() {
  device_.compute_stream().synchronize();
  device_.communication_stream().synchronize();
  device_.tp_stream().synchronize();
  std::vector<Slice> slices;
  for (const std::vector<Turn>& turns : std::exchange(turns_, {})) {
    for (size_t i = 0; i + 1 < turns.size(); ++i) {
      if (!turns[i].work.name.empty())
        slices.push_back({turns[i].work, turns[i].moment(), turns[i + 1].moment()});
    }
  }
  return slices;
}

std::unique_ptr<Communicator> recorded(std::unique_ptr<Communicator> group, std::string name,
                                       Timeline& timeline) {
  if (group->size() == 1) return group;
  return std::make_unique<RecordedCommunicator>(std::move(group), std::move(name), timeline);
}

}  // namespace tlcoord
