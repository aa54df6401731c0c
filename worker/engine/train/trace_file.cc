#include "worker/engine/train/trace_file.h"

#include <array>

#include "common/base/json.h"
#include "common/output/output_folder.h"

namespace tlcoord {
namespace {

constexpr std::array kTrackNames = {"compute", "communication", "overlapped communication",
                                    "overlapped TP communication"};
constexpr std::array kCategories = {"compute", "communication", "communication", "communication"};

// Its events, each followed by a comma. `origin` is on this process's steady clock.
std::string describe_rank(const Run& run, const std::vector<Timeline::Slice>& slices, Time origin) {
  const int rank = run.start.rank();
  const Coordinate at = Mesh::of(run.plan).coordinate_of(rank);
  std::string text;
  const auto add = [&](const char* phase, std::string_view name, size_t track, OrderedJson event) {
    const size_t thread =
        10 * (rank + size_t{1}) + track;  // Perfetto would put one with the rank's number first
    event.update(OrderedJson{{"ph", phase}, {"name", name}, {"pid", rank}, {"tid", thread}});
    text += event.dump() + ",\n";
  };
  const std::string title = fmt::format(
      "rank {} (dp {}, pp {}, {}tp {}) on {}", rank, at[Axis::kDp], at[Axis::kPp],
      run.plan.cp() > 1 ? fmt::format("cp {}, ", at[Axis::kCp]) : "", at[Axis::kTp], run.start.node());
  add("M", "process_name", 0, {{"args", {{"name", title}}}});
  add("M", "process_sort_index", 0, {{"args", {{"sort_index", rank}}}});
  const bool uses_tp_stream = run.plan.tp() > 1 || run.plan.ep() > 1;
  for (size_t track = 0; track < kTrackNames.size() - (uses_tp_stream ? 0 : 1); ++track)
    add("M", "thread_name", track, {{"args", {{"name", kTrackNames[track]}}}});

  // Whole microseconds, since a viewer drops a slice that rounding has made overlap the next.
  const auto microseconds = [&](Time time) {
    return std::chrono::floor<std::chrono::microseconds>(time - origin).count();
  };
  for (const auto& [work, begin, end] : slices) {
    const auto track = static_cast<size_t>(work.track);
    OrderedJson arguments = {{"step", work.step}};
    if (work.track != Timeline::Track::kCompute) arguments["bytes"] = work.bytes;
    add("X", work.name, track,
        {{"cat", kCategories[track]},
         {"ts", microseconds(begin)},
         {"dur", microseconds(end) - microseconds(begin)},
         {"args", arguments}});
  }
  return text;
}

// The earliest start on any rank, going by the nodes' wall clocks.
Time find_origin(Groups& groups, const std::vector<Timeline::Slice>& slices) {
  const Clock::duration to_unix = steady_to_unix();
  const std::vector<Time> starts = groups.gather(slices.front().begin + to_unix);
  return *std::min_element(starts.begin(), starts.end()) - to_unix;
}

}  // namespace

void write_trace(const Run& run) {
  const fs::path output = run.start.job().output();
  const fs::path parts = output / fmt::format(".trace-gen-{}", run.generation.number());
  const std::vector<Timeline::Slice> slices = run.groups.timeline.take();
  const std::string own = describe_rank(run, slices, find_origin(run.groups, slices));
  const auto succeeds = [&](const std::function<void()>& write) {
    try {
      write();
      return true;
    } catch (const FileError& error) {
      run.notify(fmt::format("there is no trace: {}", error.what()));
      return false;
    }
  };
  const bool is_whole = run.groups.all_agree(succeeds([&] {
    make_folders(parts);
    File::create(parts / std::to_string(run.start.rank())).write(own);
  }));
  if (run.start.rank() != 0) return;

  const auto merge = [&](File& file) {
    file.write("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n");
    for (int rank = 0, last = run.groups.world().size() - 1; rank <= last; ++rank) {
      const MappedFile part(parts / std::to_string(rank));
      file.write(part.bytes().substr(0, rank < last ? std::string::npos : part.bytes().rfind(',')));
    }
    file.write("\n]}\n");
  };
  const fs::path path = output / kTraceName;
  if (is_whole && succeeds([&] { replace_file(path, merge); })) {
    run.notify(fmt::format("steps {} to {} are traced in {}; open it in Perfetto", slices.front().work.step,
                           slices.back().work.step, path.string()));
  }
  // With any that a killed attempt has left.
  std::error_code ignored;
  for (int64_t number = 1; number <= run.generation.number(); ++number)
    fs::remove_all(output / fmt::format(".trace-gen-{}", number), ignored);
}

}  // namespace tlcoord
