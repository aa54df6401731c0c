#include "worker/engine/train/tensorboard.h"

#include "tests/support/event_files.h"

namespace tlcoord::test {
namespace {

// An output folder whose attempts write as the trainer does.
struct Output : Scratch {
  TensorBoardLog resume(int64_t steps_done) {
    return {path(), steps_done, [this](const std::string& text) { warnings.push_back(text); }};
  }
  void record(TensorBoardLog& log, const Json& line) const {
    File(path() / "metrics.jsonl", O_WRONLY | O_CREAT | O_APPEND).write(line.dump() + "\n");
    log.add(line);
  }
  void train(int64_t steps_done, int64_t last_step, double loss) {
    TensorBoardLog log = resume(steps_done);
    for (int64_t step = steps_done + 1; step <= last_step; ++step)
      record(log, {{"step", step}, {"loss", loss}});
  }
  Curve losses() const { return curves_in(path())["train/loss"]; }
  fs::path newest_file() const { return path() / "tensorboard" / list_folder(path() / "tensorboard").back(); }

  std::vector<std::string> warnings;
};

}  // namespace

TEST_CASE("TensorBoard's files have each step once, however far attempts go back") {
  Output output;
  output.train(0, 4, 1);
  // As in any event file: the length of the version's record, and the masked CRC-32C of that.
  CHECK(contents(output.newest_file()).starts_with(std::string("\x18\0\0\0\0\0\0\0\xA3\x7F\x4B\x22", 12)));
  output.train(3, 6, 2);
  CHECK(output.losses() == Curve{{1, 1}, {2, 1}, {3, 1}, {4, 2}, {5, 2}, {6, 2}});
  output.train(1, 2, 3);
  CHECK(output.losses() == Curve{{1, 1}, {2, 3}});
  output.train(0, 1, 4);
  CHECK(output.losses() == Curve{{1, 4}});
  output.train(1, 1, 5);
  CHECK(list_folder(output / "tensorboard").size() == 4);
  CHECK(output.warnings.empty());
}

TEST_CASE("TensorBoard's files get their lost steps back from metrics.jsonl") {
  Output output;
  output.train(0, 3, 1);
  output.train(1, 4, 2);
  const fs::path file = output.newest_file();
  const auto size = static_cast<int64_t>(fs::file_size(file));
  SECTION("cut short") { fs::resize_file(file, size - GENERATE(1, 30, 60, 130)); }
  SECTION("damaged") { flip_bit(file, size - GENERATE(1, 10, 45)); }
  SECTION("deleted") { fs::remove_all(output / "tensorboard"); }
  File(output / "metrics.jsonl", O_WRONLY | O_APPEND).write("[a note\n{\"step\": \"x\"}\n");
  output.train(4, 5, 3);
  CHECK(output.losses() == Curve{{1, 1}, {2, 2}, {3, 2}, {4, 2}, {5, 3}});
}

TEST_CASE("TensorBoard's files take a late validation without repeating its step") {
  Output output;
  output.train(0, 1, 1);
  TensorBoardLog log = output.resume(1);
  output.record(log,
                {{"step", 1}, {"loss", 1}, {"validation_loss", 0}, {"validation_losses", {{"code", 3}}}});
  CHECK(curves_in(output.path()) == std::map<std::string, Curve>{{"train/loss", {{1, 1}}},
                                                                 {"eval/loss", {{1, 0}}},
                                                                 {"eval/code_loss", {{1, 3}}}});
}

TEST_CASE("TensorBoard's files catch up after the storage has refused them, with one warning") {
  Output output;
  output.write("tensorboard", "a file is in the way");
  TensorBoardLog log = output.resume(0);
  for (const int step : {1, 2}) output.record(log, {{"step", step}, {"loss", 1}});
  fs::remove(output / "tensorboard");
  output.record(log, {{"step", 3}, {"loss", 1}});
  CHECK(output.losses() == Curve{{1, 1}, {2, 1}, {3, 1}});
  REQUIRE(output.warnings.size() == 1);
  CHECK_THAT(output.warnings[0], has((output / "tensorboard").string()));
}

}  // namespace tlcoord::test
