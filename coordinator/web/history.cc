#include "coordinator/web/history.h"

#include "common/base/error.h"
#include "common/base/json_integers.h"

namespace tlcoord {
namespace {

// 1 had no learning rate, gradient norm or validation sets, and 2 nothing on experts.
constexpr int kVersion = 3;
constexpr int kMaxRestarts = 200;

History::Point merged(const History::Point& earlier, const History::Point& later) {
  const int64_t samples = earlier.samples + later.samples;
  const auto mean = [&](double History::Point::*value) {
    if (std::isnan(earlier.*value)) return later.*value;
    if (std::isnan(later.*value)) return earlier.*value;
    return std::lerp(earlier.*value, later.*value, 1.0 * later.samples / samples);
  };
  return {later.step,
          mean(&History::Point::loss),
          mean(&History::Point::tokens_per_second),
          mean(&History::Point::steps_per_second),
          mean(&History::Point::lr),
          mean(&History::Point::gradient_norm),
          std::fmin(earlier.least_loss, later.least_loss),
          std::fmax(earlier.most_loss, later.most_loss),
          samples,
          mean(&History::Point::aux_loss),
          mean(&History::Point::max_expert_load),
          mean(&History::Point::min_expert_load)};
}

// A user's program may report any integer as its step.
int64_t step_in(const Json& value) {
  if (!value.is_number_integer()) throw std::out_of_range("a step is not an integer");
  return value;
}

int64_t count_in(const Json& value, int64_t most = kLargestCount) {
  if (!is_count(value, most)) throw std::out_of_range("a count is out of range");
  return value;
}

double number_in(const Json& value) { return value.is_null() ? NAN : value.get<double>(); }

}  // namespace

void History::Series::add(const Point& point) {
  while (!points.empty() && points.back().step >= point.step) points.pop_back();
  if (!points.empty() && points.back().samples < stride) {
    points.back() = merged(points.back(), point);
    return;
  }
  if (points.size() >= kMaxPoints) {
    for (size_t i = 0; i < points.size() / 2; ++i) points[i] = merged(points[2 * i], points[2 * i + 1]);
    points.resize(points.size() / 2);
    stride *= 2;
  }
  points.push_back(point);
}

OrderedJson History::Series::to_json() const {
  OrderedJson rows = OrderedJson::array();
  for (const Point& point : points) {
    rows.push_back({point.step, point.loss, point.tokens_per_second, point.steps_per_second, point.least_loss,
                    point.most_loss, point.samples});
    if (std::isnan(point.lr)) continue;
    rows.back().push_back(point.lr);
    rows.back().push_back(point.gradient_norm);
    if (std::isnan(point.aux_loss)) continue;
    for (const double value : {point.aux_loss, point.max_expert_load, point.min_expert_load})
      rows.back().push_back(value);
  }
  return {{"stride", stride}, {"points", rows}};
}

void History::Series::read(const Json& json) {
  stride = count_in(json.at("stride"));
  for (const Json& row : json.at("points")) {
    const auto number = [&](size_t column) { return column < row.size() ? number_in(row.at(column)) : NAN; };
    points.push_back({.step = step_in(row.at(0)),
                      .loss = number(1),
                      .tokens_per_second = number(2),
                      .steps_per_second = number(3),
                      .lr = number(7),
                      .gradient_norm = number(8),
                      .least_loss = number(4),
                      .most_loss = number(5),
                      .samples = count_in(row.at(6)),
                      .aux_loss = number(9),
                      .max_expert_load = number(10),
                      .min_expert_load = number(11)});
  }
}

History::History(std::string_view text, const std::string& source) {
  const Json json = parse_json_object(text, source);
  if (const Json& version = member(json, "version");
      !version.is_number_integer() || version < 1 || version > kVersion)
    throw InputError("{} has format version {}; upgrade tlcoord", source, version.dump());
  try {
    curve_.read(json.at("curve"));
    validation_.read(json.at("validation"));
    for (const auto& [name, series] : member(json, "validation_sets").items())
      validation_sets_[name].read(series);
    for (const Json& restart : json.at("restarts"))
      restarts_.emplace_back(count_in(restart.at(0), INT32_MAX - 1), step_in(restart.at(1)));
  } catch (const std::exception& error) {
    throw InputError("{} is damaged: {}", source, error.what());
  }
}

void History::add_validation(const v1::ValidationPoint& point) {
  validation_.add({point.step(), point.loss()});
  for (const auto& set : point.losses()) validation_sets_[set.first].add({point.step(), set.second});
}

void History::add_restarts(int attempt, int64_t step) {
  const int marked = restarts_.empty() ? 0 : restarts_.back().first;
  for (int next = std::max(marked, attempt - kMaxRestarts) + 1; next <= attempt; ++next)
    restarts_.emplace_back(next, step);
  if (std::ssize(restarts_) > kMaxRestarts)
    restarts_.erase(restarts_.begin(), restarts_.end() - kMaxRestarts);
}

OrderedJson History::to_json() const {
  OrderedJson sets = OrderedJson::object();
  for (const auto& [name, series] : validation_sets_) sets[name] = series.to_json();
  return {{"version", kVersion},
          {"curve", curve_.to_json()},
          {"validation", validation_.to_json()},
          {"validation_sets", sets},
          {"restarts", restarts_}};
}

}  // namespace tlcoord
