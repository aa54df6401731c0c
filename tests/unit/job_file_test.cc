#include "common/base/text.h"
#include "common/base/units.h"
#include "common/model/model_config.h"
#include "common/spec/job_check.h"
#include "common/spec/job_text.h"
#include "proto/job/data.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/train.proto.h"
#include "tests/support/catch.h"
#include "tests/support/job_refusal.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

const std::string kJob(kSmallJob);

}  // namespace

TEST_CASE("defaults are filled in, and paths start at the job file's folder") {
  const Scratch scratch;
  const v1::Job job =
      load_job_file(scratch.write("jobs/my.job.yaml", kJob), {"data.validation=[../v.txt, /abs.txt]"}).job;
  const fs::path folder = fs::canonical(scratch.path());
  CHECK(job.name() == "my.job");
  CHECK(job.output() == folder / "jobs/runs/my.job");
  CHECK(job.data().train(0) == folder / "jobs/text.txt");
  CHECK(job.data().validation(0) == folder / "v.txt");
  CHECK(job.data().validation(1) == "/abs.txt");
  CHECK(job.train().optimizer().decay_steps() == 10);
  CHECK(world_size(job) == 1);
}

TEST_CASE("every default can be spelt out, and changes nothing") {
  const Scratch scratch;
  const std::string plain = load_job_file(scratch.write("job.yaml", kJob), {}).job.DebugString();
  const std::vector<std::string> defaults = {
      "task=train",
      "priority=0",
      "precision=auto",
      "time_limit=null",
      "env={}",
      "workdir=.",
      "resources={device: auto, threads_per_rank: auto}",
      "parallel={tp: 1, pp: 1, cp: 1, schedule: 1f1b, virtual_stages: 2, order: [dp, pp, cp, tp]}",
      "parallel.zero=auto",
      "parallel.sequence_parallel=auto",
      "data={train: text.txt, format: auto, tokenizer: auto, shuffle: true}",
      "train.micro_batch_size=auto",
      "train.seed=0",
      "train.optimizer={betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, grad_clip: 1.0}",
      "train.optimizer.schedule=constant",
      "train.optimizer.warmup_steps=0",
      "train.optimizer.min_lr=0",
      "train.dynamic_batching={enabled: false, min_micro_batch_size: 1, every: 100}",
      "generate={max_new_tokens: 128, temperature: 0, top_k: 0, top_p: 1, seed: 0, max_batch_size: auto}",
      "communication={backend: auto, sync: all_reduce, algorithm: adaptive, bucket_size: 25MiB}",
      "communication.overlap=true",
      "communication.timeout=10m",
      "communication.compression={type: none, error_feedback: true}",
      "memory={strategy: auto, gradient_checkpointing: false, offload: none}",
      "fault_tolerance={max_restarts: 3, forgive_after: 1h, fatal_exit_codes: [], checkpoint_every: 10m}",
      "fault_tolerance.keep_checkpoints=3",
      "fault_tolerance.snapshot_every=auto",
      "fault_tolerance.progress_timeout=auto",
      "fault_tolerance.grace_period=auto",
      "train.on_data_change=refuse",
      "lora=false",
      "export={dtype: auto, merge: true}",
      "data.loss_on=assistant",
      "data.document_mask=false",
      "monitoring={enabled: true, interval: 1s, tensorboard: true}"};
  CHECK(load_job_file(scratch / "job.yaml", defaults).job.DebugString() == plain);
}

TEST_CASE("monitoring's values are checked") {
  for (const std::string value : {"5", "[5]", "[0, 2]", "[1, 2, 3]", "{first: 1}"})
    CHECK_THAT(refusal_of(kJob, {"monitoring.trace_steps=" + value}), has("[first, last]"));
  for (const std::string value : {"[5, 4]", "[1, 101]"})
    CHECK_THAT(refusal_of(kJob, {"monitoring.trace_steps=" + value}), has("of at most 100"));
  CHECK_THAT(refusal_of(kJob, {"monitoring.interval=0s"}), has("at least 100ms"));
  CHECK_THAT(refusal_of(kJob, {"monitoring.interval=99ms"}), has("from 100"));
}

TEST_CASE("a bad trade-off is refused by name") {
  CHECK(refusal_of(kJob, {"parallel=AUTO"}) == "accepted");
  CHECK_THAT(refusal_of(kJob, {"parallel=true"}), has("parallel must be auto, or a section"));
  for (const std::string setting : {"parallel=automatic",
                                    "parallel.schedule=zero",
                                    "parallel.virtual_stages=0",
                                    "parallel.virtual_stages=65",
                                    "parallel.order=[tp, tp, dp]",
                                    "parallel.order=[]",
                                    "parallel.order=[tp, dp]",
                                    "communication.sync=zero",
                                    "communication.algorithm=star",
                                    "communication.backend=mpi",
                                    "communication.max_chunk_size=12",
                                    "communication.compression.type=zip",
                                    "communication.compression.bits=4",
                                    "communication.compression.ratio=2",
                                    "communication.compression.rank=-1",
                                    "memory.strategy=most",
                                    "memory.offload=nvme",
                                    "hardware.gpu=H1000",
                                    "hardware.teraflops=0",
                                    "hardware.link_bandwidth=fast",
                                    "train.dynamic_batching.every=0",
                                    "train.dynamic_batching.min_micro_batch_size=9",
                                    "train.micro_batch_size=9"}) {
    const std::string message =
        refusal_of(kJob, {"train.dynamic_batching={enabled: true, max_micro_batch_size: 8}", setting});
    REQUIRE(message != "accepted");
    CHECK_THAT(message.substr(message.find(": ", setting.size())), has(split(setting, '=')[0]));
  }
}

TEST_CASE("a model that this release lacks is refused by name") {
  CHECK_THAT(refusal_of(kJob, {"model.config={model_type: gemma, rope_theta: 1}"}),
             has("model_type is \"gemma\""));
  CHECK_THAT(refusal_of(kJob, {"model.config.activation_function=relu"}),
             has("activation_function is \"relu\""));
}

TEST_CASE("evaluate and generate need only their own keys, and name those that do not apply") {
  const std::string model = kJob.substr(0, kJob.find("data:"));
  CHECK_THAT(refusal_of(model + "task: evaluate\n"), has("data.validation"));
  CHECK(refusal_of(model + "task: evaluate\ndata: {validation: v.txt}\n") == "accepted");
  CHECK_THAT(refusal_of(model + "task: generate\n"), has("generate.prompts"));
  const std::string generate = model + "task: generate\ngenerate: {prompts: p.jsonl}\n";
  CHECK(refusal_of(generate) == "accepted");
  for (const std::string setting :
       {"generate.max_new_tokens=0", "generate.temperature=-1", "generate.top_k=-1", "generate.top_p=0",
        "generate.top_p=1.5", "generate.max_batch_size=0"}) {
    CHECK_THAT(refusal_of(generate, {setting}), has(": " + split(setting, '=')[0]));
  }
  const Scratch scratch;
  CHECK(load_job_file(scratch.write("job.yaml", kJob), {"task=evaluate", "data.validation=v.txt"}).notice ==
        "data.train, train.steps, train.global_batch_size: no effect on 'task: evaluate'");
}

TEST_CASE("settings that ask for both CPUs and GPUs, or for another task, are refused") {
  CHECK_THAT(refusal_of(kJob, {"resources.gpu_ids=0", "communication.backend=gloo"}),
             has("gloo works only on CPUs"));
  CHECK_THAT(refusal_of(kJob, {"resources.device=cpu", "communication.backend=nccl"}),
             has("nccl works only on GPUs"));
  CHECK_THAT(refusal_of(kJob, {"resources.gpu_ids=[1, 1]"}), has("names GPU 1 twice"));
  CHECK_THAT(refusal_of(kJob, {"resources.gpu_ids=[]"}), has("at least one GPU"));
  CHECK_THAT(refusal_of(kJob, {"collectives.max_size=1MiB"}), has("needs 'task: collectives'"));
}

TEST_CASE("a mistake is named with its line and its cure") {
  CHECK_THAT(refusal_of(kJob + "  optimiser: {}\n"),
             has("job.yaml:8: unknown key 'train.optimiser'; did you mean 'optimizer'?"));
  CHECK_THAT(refusal_of(kJob + "  batch_size: 2\n"), has("did you mean 'global_batch_size'?"));
  CHECK_THAT(refusal_of(kJob + "  steps: 5\n"),
             has("job.yaml:8: 'steps' is given twice") && has("job.yaml:6"));
  CHECK_THAT(refusal_of(kJob + "\tseed: 5\n"), has("job.yaml:8: this line is indented with a tab"));
  CHECK_THAT(refusal_of(kJob + "  seed: soon\n"),
             has("job.yaml:8: train.seed must be a whole number") && has("'soon'"));
  CHECK_THAT(refusal_of(kJob + "  optimizer:\n    betas: [0.9, 1]\n"),
             has("job.yaml:9: train.optimizer.betas is 1"));
  CHECK_THAT(refusal_of(kJob + "parallel: {dp: 0}\n"), has("job.yaml:8: parallel.dp must be at least 1"));
  CHECK_THAT(refusal_of(kJob + "parallel: {dp: 2\n"), has("not valid YAML"));
  CHECK_THAT(refusal_of("output: \"runs/a\n" + kJob), has("job.yaml:1") && has("quote"));
  CHECK_THAT(refusal_of(kJob + "---\nname: two\n"), has("job.yaml:9: a second document"));
  CHECK_THAT(refusal_of(kJob + "name: caf\xE9\n"), has("job.yaml:8: this is not UTF-8"));
  CHECK_THAT(refusal_of(kJob, {"train.epochs=0"}), has("train.epochs") && has("above 0"));
  CHECK_THAT(refusal_of(kJob, {"train.optimizer.warmup_steps=0.03"}), has("a percentage such as 3%"));
  CHECK_THAT(refusal_of(kJob, {"train.optimizer.cooldown_steps=5"}), has("needs 'schedule: wsd'"));
  CHECK_THAT(refusal_of(kJob, {"data.validation_split=5"}), has("a fraction below 1"));
  CHECK_THAT(refusal_of(kJob, {"data.validation_split=0.1", "data.validation=b"}), has("keep one"));
  CHECK_THAT(refusal_of(kJob, {"data.train=[a, {path: b, weight: 1}]"}), has("only 1 of the 2 entries"));
  CHECK_THAT(refusal_of(kJob, {"data.train=[{path: b, weight: 0}]"}), has("a weight above 0"));
  CHECK_THAT(refusal_of(kJob, {"train.steps=10.000"}),
             has("--set train.steps=10.000: train.steps must be a whole number"));
  CHECK_THAT(refusal_of(kJob, {"model.config.n_layers=2"}), has("did you mean 'n_layer'?"));
  CHECK_THAT(refusal_of(kJob, {"model.config.n_head=3"}), has("3 heads do not divide n_embd, 16"));
  CHECK_THAT(refusal_of(kJob, {"communication.timeout=30"}), has("a time with its unit"));
  CHECK_THAT(refusal_of(kJob, {"train.validate_every=5"}), has("needs data.validation"));
  CHECK_THAT(refusal_of(kJob, {"name=../up"}), has("cannot name a folder"));
  CHECK_THAT(refusal_of(kJob, {"env.A=" + std::string(140'000, 'x')}), has("limit of 128 KiB"));
  CHECK_THAT(refusal_of(kJob + "  seed:\u00A01\n"), has("job.yaml:8: this line has no-break spaces"));
  CHECK_THAT(refusal_of(kJob, {"steps"}), has("expected KEY=VALUE"));
  CHECK_THAT(refusal_of(""), has("the file is empty"));
}

TEST_CASE("a bad setting of recovery is named with what would do") {
  const auto refusal_of_key = [](const std::string& entry) {
    return refusal_of(kJob + "fault_tolerance:\n  " + entry + "\n");
  };
  for (const std::string value : {"0", "-1", "10s"}) {
    CHECK_THAT(refusal_of_key("snapshot_every: " + value),
               has("job.yaml:9") && has("a number of steps, auto or never"));
  }
  for (const std::string value : {"30", "0s", "{save: soon}"}) {
    CHECK_THAT(refusal_of_key("progress_timeout: " + value),
               has("job.yaml:9") && has("a time such as 5m, auto or never"));
  }
  CHECK_THAT(refusal_of_key("progress_timeout: {steps: 1m}"), has("did you mean 'step'?"));

  const std::string elastic = "resources.world_size={min: 2, max: 4}";
  CHECK_THAT(refusal_of(kJob, {elastic, "parallel.dp=2"}), has("remove parallel.dp"));
  CHECK_THAT(refusal_of(kJob, {elastic, "task=collectives"}), has("tries one size"));
}

TEST_CASE("a job file works as people save it") {
  const Scratch scratch;
  const auto load = [&](const std::string& text) {
    return load_job_file(scratch.write("job.yaml", text), {}).job.DebugString();
  };
  const std::string expected = load(kJob);
  std::string utf16 = "\xFF\xFE";
  for (const char c : kJob) utf16 += std::string{c, '\0'};
  CHECK(load(std::string(kByteOrderMark) + join(split(kJob, '\n'), "\r\n")) == expected);
  CHECK(load(join(split(kJob, '\n'), "\r")) == expected);
  CHECK(load(utf16) == expected);
  CHECK(
      load(
          R"({"name": "\ud83d\ude42 \\ud83d", "model": {"path": "m"}, "data": {"train": "t"}, "train": {"steps": 1, "global_batch_size": 1}})") ==
      load("{name: 🙂 \\ud83d, model: {path: m}, data: {train: t}, train: {steps: 1, global_batch_size: "
           "1}}"));
  CHECK(load("---\n# a comment\n" + kJob + "\t\n---\n") == expected);
  CHECK(load(R"({
	"model": {"config": {"vocab_size": 257, "n_positions": 16, "n_embd": 16, "n_layer": 5, "n_head": 4}},
	"data": {"train": ["text.txt"]}, "train": {"steps": 1e1, "global_batch_size": "10"}})") == expected);
}

TEST_CASE("tabs in block scalars, YAML's escapes and choices in capitals are accepted") {
  const Scratch scratch;
  const std::string more = "  optimizer: {schedule: COSINE}\nenv:\n  A: |\n    a\n    \tb\n  B: \"\\_\"\n";
  const v1::Job job = load_job_file(scratch.write("job.yaml", kJob + more), {}).job;
  CHECK(job.env().at("A") == "a\n\tb\n");
  CHECK(job.env().at("B") == "\u00A0");
  CHECK(job.train().optimizer().schedule() == v1::RATE_SCHEDULE_COSINE);
}

TEST_CASE("a job that is written out reads as the same job") {
  const v1::Job job =
      small_job({"name='a: #b'", "parallel={dp: 2, pp: 2, schedule: interleaved, order: [pp, dp, tp]}",
                 "time_limit=90m", "data.validation=[v.txt, '*.txt']", "train.validate_every=3",
                 "train.optimizer={lr: 1.2345678901e-7, schedule: cosine}",
                 "communication={bucket_size: 1234567, compression: {type: top_k, ratio: 0.1}}",
                 "memory.offload=cpu", "fault_tolerance={checkpoint_every: 7, grace_period: 1500ms}",
                 "fault_tolerance.progress_timeout={step: 1m, save: never}", "monitoring.trace_steps=[2, 3]",
                 "resources={nodes: ['007', 'null'], max_memory_per_device: 1GB}"});
  const Scratch scratch;
  CHECK(load_job_file(scratch.write("again.yaml", job_yaml(job)), {}).job.DebugString() == job.DebugString());
}

TEST_CASE("the schema decides a value's type") {
  const v1::Job job = small_job({"env={A: 010, B: yes, C: 1e-4}", "train.optimizer.lr=1e-4", "name=007",
                                 "fault_tolerance.checkpoint_every=50"});
  CHECK(job.env().at("A") + job.env().at("B") + job.env().at("C") == "010yes1e-4");
  CHECK(job.train().optimizer().lr() == 1e-4);
  CHECK(job.name() == "007");
  CHECK(job.fault_tolerance().checkpoint_every_steps() == 50);
  CHECK(parse_size("8GB") == 8'000'000'000);
  CHECK(parse_size("1.5 MiB") == 1'572'864);
  CHECK(parse_duration("1h30m") == Milliseconds(5'400'000));
  CHECK(!parse_number("nan"));
  CHECK(!parse_size("8 gigs"));
}

TEST_CASE("files past the limits are refused") {
  CHECK_THAT(refusal_of(kJob + "# " + std::string(1 << 20, 'x')), has("over the limit of 1.0 MiB"));
  CHECK_THAT(refusal_of("env: " + std::string(100'000, '[')), has("job.yaml:1"));
  CHECK_THAT(refusal_of("env: " + std::string(40, '[') + std::string(40, ']')), has("deeper than 32"));
  CHECK_THAT(refusal_of("env: &a [*a]"), has("an alias cannot refer"));
  std::string laughs = "a0: &a0 [x, x, x, x, x, x, x, x]\n";
  for (int i = 1; i < 20; ++i) laughs += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
  CHECK_THAT(refusal_of(laughs), has("expands to over"));
}

TEST_CASE("settings that do not apply get one notice each") {
  CHECK(job_notices(small_job()).empty());
  const std::vector<std::string> notices =
      job_notices(small_job({"model.config.attn_pdrop=0.1", "model.config.resid_pdrop=0.1",
                             "train.optimizer.min_lr=1e-5", "train.micro_batch_size=11"}));
  REQUIRE(notices.size() == 3);
  CHECK_THAT(join(notices, "\n"),
             has("dropout") && has("constant schedule") && has("micro_batch_size is lowered"));
}

TEST_CASE("the usual names of ZeRO and of activation checkpointing are answered with ours") {
  CHECK_THROWS_WITH(small_job({"memory.strategy=full"}), has("aggressive (full)"));
  CHECK_THROWS_WITH(small_job({"communication.sync=zero1"}), has("reduce_scatter, which is ZeRO-1"));
}

}  // namespace tlcoord::test
