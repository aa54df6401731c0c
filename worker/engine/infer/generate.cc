// Every rank keeps the batches of all replicas, and learns every sampled token. So all agree, with no further
// message, on what each pass holds and where the next prompt goes.

#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/model/model_config.h"
#include "common/output/job_data.h"
#include "proto/attempt.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/model.proto.h"
#include "worker/engine/infer/completions_file.h"
#include "worker/engine/infer/pass_runner.h"
#include "worker/engine/infer/prompts.h"
#include "worker/engine/infer/tasks.h"
#include "worker/engine/runtime/diverged.h"
#include "worker/engine/runtime/initial_weights.h"
#include "worker/engine/runtime/output_lease.h"

namespace tlcoord {
namespace {

constexpr double kSecondsBetweenReports = 0.05;

std::vector<int32_t> end_tokens_of(const v1::Job& job, const Prompts& prompts,
                                   std::optional<int32_t> end_of_turn, Supervisor& supervisor) {
  std::vector<int32_t> tokens = stated_end_tokens(job.model());
  const std::optional<int32_t> taught = prompts.end_token();
  if (taught && tokens.empty()) tokens.push_back(*taught);
  if (end_of_turn && std::ranges::count(tokens, *end_of_turn) == 0) tokens.push_back(*end_of_turn);
  if (taught && std::ranges::count(tokens, *taught) == 0) {
    supervisor.notify(
        fmt::format("the tokenizer's end token, {}, is not the model's eos_token_id, so it ends no "
                    "completion; if the model was trained with it, add it to generation_config.json",
                    *taught));
  }
  return tokens;
}

class Generator {
 public:
  Generator(const v1::RankStart& start, Device& device, Groups& groups, Supervisor& supervisor)
      : start_(start),
        plan_(start.plan()),
        groups_(groups),
        supervisor_(supervisor),
        job_(with_model_from(start.job(), start.preparation().model_path())),
        lease_(lease_output(start, groups)),
        prompts_file_(find_prompts(job_, start.preparation())),
        prompts_(job_, prompts_file_, plan_, std::bind_front(&Supervisor::notify, &supervisor)),
        state_(device, plan_, start.rank()),
        runner_(start.job(), plan_, device, groups, state_.parameters()),
        rules_{.pass_tokens = static_cast<size_t>(plan_.pass_tokens()),
               .max_new_tokens = static_cast<size_t>(start.job().generate().max_new_tokens()),
               .max_length = static_cast<size_t>(plan_.sequence_length()),
               .seed = start.job().generate().seed(),
               .end_tokens = end_tokens_of(job_, prompts_, prompts_file_.end_of_turn, supervisor)} {
    for (int turn = 0; turn < plan_.pp(); ++turn) {
      const int size = turn < plan_.micro_batches() ? plan_.micro_batch_size() : 0;
      for (int replica = 0; replica < plan_.dp(); ++replica) batches_.emplace_back(rules_, size, turn * size);
    }
  }

  Outcome run() {
    resume();
    began_ = Clock::now();
    progress_.set_phase(v1::PHASE_STEP);
    progress_.set_steps(prompts_.count());
    report();
    for (int64_t tick = 0; ended_ < prompts_.count(); ++tick) {
      begin_passes(tick);
      const int64_t own = tick - groups_[Axis::kPp].rank();
      const int replica = groups_.at[Axis::kDp];
      const std::vector<int32_t> sampled =
          runner_.tick(batch(own, replica).pass(), batch(own + 1, replica).pass());
      end_passes(tick + 1, sampled);
      if (seconds_since(reported_at_) >= kSecondsBetweenReports) report();
    }
    if (file_) summarise();
    report();
    return Outcome::kFinished;
  }

 private:
  // The one that enters the first stage at `tick`.
  ContinuousBatch& batch(int64_t tick, int replica) {
    return batches_[(tick + plan_.pp()) % plan_.pp() * plan_.dp() + replica];
  }

  void resume() {
    const v1::Generate& wanted = start_.job().generate();
    const std::string weights = load_initial_weights(state_, start_, groups_);
    const Json settings = {
        {"model", {weights, to_hex(checksum(job_.model().config_json())), rules_.end_tokens}},
        {"generate.prompts", agreed_fingerprint("generate.prompts", prompts_.fingerprint(), start_, groups_)},
        {"data.sequence_length", plan_.sequence_length()},
        {"generate.max_new_tokens", wanted.max_new_tokens()},
        {"generate.temperature", wanted.temperature()},
        {"generate.top_k", wanted.top_k()},
        {"generate.top_p", wanted.top_p()},
        {"generate.seed", wanted.seed()}};
    agreed_fingerprint("model.path", checksum(settings.dump()), start_, groups_);
    if (start_.rank() == 0) {
      lease_.require_current();
      file_.emplace(start_.job().output(), settings);
    }
    admitted_ = ended_ = std::min(prompts_.count(), groups_.gather<int64_t>(file_ ? file_->lines() : 0)[0]);
    prompts_.skip(admitted_);
    if (ended_ > 0 && file_)
      supervisor_.notify(fmt::format("{} already holds {} of {}", file_->path().string(), ended_,
                                     count_of(prompts_.count(), "completion")));
  }

  void begin_passes(int64_t tick) {
    // A few prompts are spread over all micro-batches, so that every replica and stage has work.
    const int64_t fair_share =
        ceil_div(prompts_.count() - ended_, int64_t{plan_.dp()} * plan_.micro_batches());
    for (int replica = 0; replica < plan_.dp(); ++replica) {
      ContinuousBatch& next = batch(tick, replica);
      while (admitted_ < prompts_.count() && next.has_room() && next.size() < fair_share)
        next.admit(admitted_++, prompts_.next());
      next.begin_pass();
    }
    // A replica's experts serve the others too, so it runs a pass whenever they do.
    const int ep = expert_ranks(plan_);
    for (int first = 0; first < plan_.dp(); first += ep) {
      const std::span group(&batch(tick, first), ep);
      if (std::ranges::all_of(group, [](const ContinuousBatch& each) { return each.pass().tokens.empty(); }))
        continue;
      for (ContinuousBatch& each : group) each.fill_empty_pass();
    }
  }

  // Of the batches that have just left the last stage, and so enter the first again at `tick`.
  void end_passes(int64_t tick, std::span<const int32_t> sampled) {
    for (int replica = 0; replica < plan_.dp(); ++replica) {
      ContinuousBatch& done = batch(tick, replica);
      const auto own =
          sampled.subspan(size_t{1} * replica * plan_.micro_batch_size(), done.pass().last_rows.size());
      if (std::count(own.begin(), own.end(), kNoToken) > 0)
        throw DivergedError("the logits are not finite; check the model's weights");
      new_tokens_ += std::ssize(own);
      for (const Sequence& sequence : done.end_pass(own)) {
        ++ended_;
        if (file_) write(sequence);
      }
    }
  }

  void write(const Sequence& sequence) {
    const std::span<const int32_t> tokens = sequence.completion();
    const bool has_ended = rules_.is_end(tokens.back());
    const std::optional<std::string> text =
        prompts_.text_of(tokens.first(tokens.size() - (has_ended ? 1 : 0)));
    if (!has_ended && tokens.size() < rules_.max_new_tokens) ++cut_short_;
    lease_.require_current();
    file_->add(sequence.index, {{"index", sequence.index},
                                {"tokens", std::vector(tokens.begin(), tokens.end())},
                                {"text", text ? OrderedJson(*text) : OrderedJson()}});
  }

  void summarise() {
    const double seconds = seconds_since(began_);
    file_->sync();
    if (cut_short_ > 0) {
      supervisor_.notify(fmt::format("{} stopped at data.sequence_length, {}, before generate.max_new_tokens",
                                     count_of(cut_short_, "completion"), plan_.sequence_length()));
    }
    progress_.set_summary(fmt::format(
        "{} in {:.3f} s. {} has {}. The model is {}.", count_of(new_tokens_, "new token"), seconds,
        one_line(file_->path().string()), count_of(ended_, "completion"), one_line(describe_model(start_))));
    log::info("{}", progress_.summary());
  }

  void report() {
    reported_at_ = Clock::now();
    progress_.set_step(file_ ? file_->lines() : ended_);
    progress_.set_tokens_per_second(new_tokens_ > 0 ? new_tokens_ / seconds_since(began_) : 0);
    *progress_.mutable_counters() = counters_of(groups_.traffic());
    supervisor_.report(progress_);
  }

  const v1::RankStart& start_;
  const v1::Plan& plan_;
  Groups& groups_;
  Supervisor& supervisor_;
  v1::Job job_;  // with the trained model, if there is one
  GenerationClaim lease_;
  PromptsFile prompts_file_;
  Prompts prompts_;
  ModelState state_;
  PassRunner runner_;
  BatchRules rules_;
  std::vector<ContinuousBatch> batches_;  // by turn, then replica
  std::optional<CompletionsFile> file_;   // on rank 0
  int64_t admitted_ = 0;
  int64_t ended_ = 0;
  int64_t new_tokens_ = 0;
  int64_t cut_short_ = 0;
  v1::Progress progress_;
  Time began_;
  Time reported_at_;
};

}  // namespace

Outcome generate(const Rank& rank) {
  Generator task(rank.start, rank.device, rank.groups, rank.supervisor);
  return run_or_give_up(task, rank);
}

}  // namespace tlcoord
