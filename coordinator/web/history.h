#pragma once

#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "common/base/json.h"
#include "proto/rank.proto.h"

namespace tlcoord {

// A job's curves, with a bounded number of points: at the limit, neighbouring points merge. NaN stands for no
// value.
class History {
 public:
  static constexpr size_t kMaxPoints = 1000;

  struct Point {
    int64_t step = 0;  // the last that it covers
    double loss = NAN;
    double tokens_per_second = NAN;
    double steps_per_second = NAN;
    double lr = NAN;
    double gradient_norm = NAN;
    double least_loss = loss;
    double most_loss = loss;
    int64_t samples = 1;
    double aux_loss = NAN;
    double max_expert_load = NAN;
    double min_expert_load = NAN;
  };

  History() = default;
  // Takes what to_json gave. Throws an InputError that starts with `source`.
  History(std::string_view text, const std::string& source);

  // A step that is done again replaces all points from there on.
  void add(const Point& point) { curve_.add(point); }
  void add_validation(const v1::ValidationPoint& point);
  // Marks the attempts up to this one that are not marked yet.
  void add_restarts(int attempt, int64_t step);

  OrderedJson to_json() const;

 private:
  struct Series {
    void add(const Point& point);
    OrderedJson to_json() const;
    void read(const Json& json);

    std::vector<Point> points;
    int64_t stride = 1;  // samples in a full point
  };

  Series curve_;
  Series validation_;
  std::map<std::string, Series> validation_sets_;
  std::vector<std::pair<int, int64_t>> restarts_;  // the newest: an attempt, and the last step before it
};

}  // namespace tlcoord
