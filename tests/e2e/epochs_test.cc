// Runs as people think of them: epochs, validation splits and sets, mixtures, schedules and the best
// checkpoint.

#include <csignal>

#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {
namespace {

// The golden examples, whose 23 lines are few enough to learn by heart.
class Examples : public JobFolder {
 public:
  Examples() : JobFolder("examples") {}

  static Words by_epochs(double epochs, const Words& more = {}) {
    return Words{fmt::format("train={{epochs: {}, global_batch_size: 4}}", epochs),
                 "data.sequence_length=null", "export.dtype=fp32"} +
           more;
  }

  std::vector<int64_t> steps_with(const char* key) const {
    std::vector<int64_t> steps;
    for (const Json& line : metrics()) {
      if (line.contains(key)) steps.push_back(line["step"]);
    }
    return steps;
  }

  Json evaluation(const Words& overrides) const {
    run(overrides + Words{"task=evaluate"});
    return json_in(output() / "evaluation.json");
  }

  // So many examples of one shape.
  std::string repeated(const std::string& name, const std::string& completion, int count) const {
    std::string lines;
    for (int i = 0; i < count; ++i) lines += Json{{"prompt", "a"}, {"completion", completion}}.dump() + "\n";
    return write(name, lines);
  }
};

}  // namespace

TEST_CASE_METHOD(Examples, "a run by epochs holds out a split, validates after each epoch, and can go on") {
  const Words split = {"data.validation=null", "data.validation_split=0.13", "data.shuffle=true"};
  CHECK_THAT(run(by_epochs(2.5, split)).err, has("2.5 epochs of 20 samples in batches of 4: 13 steps"));
  const std::vector<Json> lines = metrics();
  CHECK(steps_with("validation_loss") == std::vector<int64_t>{5, 10, 13});
  CHECK(lines[4]["epoch"] == 1.0);
  CHECK(lines[9]["tokens"] == 2 * lines[4]["tokens"].get<int64_t>());  // every sample once, in another order
  CHECK(lines[9]["loss"] != lines[4]["loss"]);
  CHECK(lines[0]["lr"] == 2e-5);
  CHECK_THAT(evaluation(by_epochs(2.5, split))["loss"].get<double>(),
             near(lines.back()["validation_loss"], 1e-6));

  CHECK_THAT(try_run(by_epochs(3, split + Words{"data.validation_split=0.2"})).err, has("other data"));
  CHECK_THAT(try_run(by_epochs(3, split + Words{"task=evaluate", "train.seed=1"})).err,
             has("samples that were trained on"));
  REQUIRE(tlcoord({"run", output() / "job.yaml", "--set", "train.epochs=3"}).code == 0);
  CHECK(metrics().back()["tokens"] == 3 * lines[4]["tokens"].get<int64_t>());
}

TEST_CASE_METHOD(Examples, "a resumed run keeps its learning rate where the job states none") {
  run(by_epochs(0.5, {"train.optimizer.lr=0.002"}));
  run(by_epochs(1));
  CHECK(metrics().back()["lr"] == 0.002);
}

TEST_CASE_METHOD(Examples, "WSD warms up and cools down over percentages of the run") {
  run(
      {"train={steps: 10, optimizer: {lr: 0.5e-3, min_lr: 0.1e-3, schedule: wsd, warmup_steps: 15%, "
       "cooldown_steps: 40%}}"});
  const std::vector<double> expected = {0.25, 0.5, 0.5, 0.5, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1};
  const std::vector<Json> lines = metrics();
  REQUIRE(lines.size() == expected.size());
  for (size_t i = 0; i < lines.size(); ++i)
    CHECK_THAT(lines[i]["lr"].get<double>(), near(expected[i] * 1e-3, 1e-12));
}

TEST_CASE_METHOD(Examples,
                 "a mixture's entries get their shares of the samples, and named sets their own losses") {
  const std::string few = repeated("few.jsonl", "b", 2);
  const std::string many = repeated("many.jsonl", "c d e f g", 30);
  const auto tokens_of_step = [&](const std::string& train) {
    run(by_epochs(0.1, {"data.train=" + train, "data.validation=null"}), {"--fresh"});
    return metrics()[0]["tokens"].get<int64_t>();
  };
  const int64_t expected = (3 * tokens_of_step(few) + tokens_of_step(many)) / 4;
  CHECK(tokens_of_step(fmt::format("[{{path: {}, weight: 3}}, {{path: {}, weight: 1}}]", few, many)) ==
        expected);

  const std::string sets = fmt::format("data.validation={{few: {}, many: [{}]}}", few, many);
  run(by_epochs(0.3, {sets}), {"--fresh"});
  const Json last = metrics().back();
  const Json both = evaluation(by_epochs(1, {sets}));
  CHECK_THAT(both["loss"].get<double>(), near(last["validation_loss"], 1e-6));
  const double alone = evaluation(by_epochs(1, {"data.validation=" + few}))["loss"];
  CHECK_THAT(last["validation_losses"]["few"].get<double>(), near(alone, 1e-6));
  CHECK_THAT(both["losses"]["few"].get<double>(), near(alone, 1e-6));
  CHECK(last["validation_losses"]["many"] != last["validation_losses"]["few"]);
}

TEST_CASE_METHOD(Examples, "the best checkpoint outlasts pruning and a kill, and is exported") {
  const Words overfitting =
      by_epochs(60, {"data.validation=null", "data.validation_split=0.3", "train.optimizer.lr=0.003",
                     "fault_tolerance={keep_checkpoints: 1, checkpoint_every: 25, snapshot_every: 1}"});
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const std::string id = cluster.submit(*this, overfitting + Words{"train.epochs=100000", "output=killed"});
  eventually("overfitting", [&] { return cluster.status(id)["step"] > 240; });
  kill(cluster.status(id)["ranks"][0]["pid"], SIGKILL);
  cluster.running(id, 1);
  cluster.call({"cancel", id});
  cluster.finish(id);
  const int64_t steps = json_lines(path() / "killed/metrics.jsonl").back()["step"].get<int64_t>() + 500;
  run(overfitting + Words{fmt::format("train.steps={}", steps), "train.epochs=null", "output=killed"});

  run(overfitting);
  double lowest = INFINITY;
  for (const Json& line : metrics()) lowest = std::min(lowest, line.value("validation_loss", lowest));
  REQUIRE(lowest < metrics().back()["validation_loss"].get<double>());
  CHECK(checkpoints().size() == 2);
  CHECK(contents(path() / "killed/best/model.safetensors") == contents(output() / "best/model.safetensors"));
  const Words of_best = {"model.path=" + (output() / "best").string()};
  CHECK_THAT(evaluation(overfitting + of_best)["loss"].get<double>(), near(lowest, 1e-6));

  // In a shorter run the last step is the best.
  run(overfitting + Words{"train.epochs=1"}, {"--fresh"});
  CHECK(!path_exists(output() / "best"));
}

TEST_CASE_METHOD(Examples, "a validation that a stop cut short is done on resuming, and can be the best") {
  // So many examples that the stop comes while they are scored. Training makes their loss worse.
  const Words settings = {"data.validation=" + repeated("many.jsonl", "zzzz ####", 6000),
                          "train={steps: 8, validate_every: 2, global_batch_size: 4, optimizer: {lr: 0.03}}"};
  run(settings + Words{"output=undisturbed"});
  const Json first = json_lines(path() / "undisturbed/metrics.jsonl").at(1);

  Process stopped("tlcoord", command("run", settings));
  eventually("step 1", [&] { return last_step() >= 1; });
  stopped.signal(SIGINT);
  stopped.wait();
  run(settings);
  CHECK(steps_with("validation_loss") == std::vector<int64_t>{2, 4, 6, 8});
  CHECK(metrics().at(1)["validation_loss"] == first["validation_loss"]);
  CHECK(contents(output() / "best/model.safetensors") ==
        contents(path() / "undisturbed/best/model.safetensors"));
}

TEST_CASE_METHOD(Examples, "with a document mask, documents in a stream score as they do alone") {
  const Words texts = {"one two", "three and four", "five"};
  std::string documents;
  std::string examples;
  for (const std::string& text : texts) {
    documents += Json{{"text", text}}.dump() + "\n";
    examples += Json{{"prompt", ""}, {"completion", text}}.dump() + "\n";
  }
  const Json alone = evaluation(
      {"data.validation=" + write("examples.jsonl", examples).string(), "data.sequence_length=null"});
  // One sample of all the tokens but the last: those that count, and the first of each document.
  const Words stream = {"data.validation=" + write("documents.jsonl", documents).string(),
                        fmt::format("data.sequence_length={}", alone["tokens"].get<int>() + 2)};
  const Json masked = evaluation(stream + Words{"data.document_mask=true"});
  CHECK(masked["tokens"] == alone["tokens"]);
  CHECK_THAT(masked["loss"].get<double>(), near(alone["loss"], 1e-6));
  CHECK(evaluation(stream)["tokens"] > alone["tokens"]);

  CHECK_THAT(try_run({"data.document_mask=true"}).err, has("data.document_mask is for documents"));
  const std::string end = "<|endoftext|>";
  write("documents.jsonl", documents + Json{{"text", "a" + end + "b"}}.dump());
  CHECK_THAT(try_run(stream + Words{"task=evaluate", "data.document_mask=true"}).err,
             has("documents.jsonl:4: ") && has("cut it apart"));
}

}  // namespace tlcoord::test
