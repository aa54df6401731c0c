// The attention kernels of every Device, checked as in device_test.cc.

#include "tests/contract/device_bench.h"

namespace tlcoord::test {
namespace {

int64_t row_width(const AttentionShape& shape, int64_t head_width) {
  return (shape.heads + 2 * shape.heads / shape.group) * head_width;
}

Values reference_attention(const Values& qkv, AttentionShape shape, int64_t head_width) {
  const int64_t row = row_width(shape, head_width), keys = shape.heads / shape.group * head_width;
  Values out;
  std::vector<int64_t> starts;  // of each token's sequence
  for (const int32_t length : shape.packed_lengths) starts.insert(starts.end(), length, std::ssize(starts));
  for (int64_t t = 0; t < std::ssize(qkv) / row; ++t) {
    for (int64_t head = 0; head < shape.heads; ++head) {
      const double* query = &qkv[t * row + head * head_width];
      Values sum(head_width);
      double total = 0;
      for (int64_t s = starts.empty() ? t - t % shape.sequence_length : starts[t]; s <= t; ++s) {
        if (shape.window > 0 && t - s >= shape.window) continue;
        const double* key = &qkv[s * row + (shape.heads + head / shape.group) * head_width];
        const double weight = std::exp(shape.scale * std::inner_product(query, query + head_width, key, 0.0));
        total += weight;
        for (int64_t c = 0; c < head_width; ++c) sum[c] += weight * key[keys + c];
      }
      for (const double value : sum) out.push_back(value / total);
    }
  }
  return out;
}

// Both passes over `rows` random tokens, against the reference.
void check_attention(Bench& b, const AttentionShape& shape, int64_t rows, int64_t head_width) {
  const int64_t width = shape.heads * head_width, all = row_width(shape, head_width);
  const Tensor qkv = b.random(rows, all), d_out = b.random(rows, width);
  const Tensor out = b.poisoned(rows, width), log_sum_exp = b.poisoned32(rows, shape.heads),
               d_qkv = b.poisoned(rows, all);
  const auto reference = [&](const Values& v) { return reference_attention(v, shape, head_width); };
  b.kernels.attention(qkv, shape, out, log_sum_exp);
  b.check(out, reference(b.get(qkv)));
  b.kernels.attention_backward(qkv, out, log_sum_exp, d_out, shape, d_qkv);
  b.check_gradient(d_qkv, reference, b.get(qkv), b.get(d_out));
}

// Rows `which` of `values`.
Values rows_of(const Values& values, int64_t width, const std::vector<int64_t>& which) {
  Values rows;
  for (const int64_t row : which) rows.insert(rows.end(), &values[row * width], &values[row * width] + width);
  return rows;
}

struct FusedCase {
  int64_t length;
  int64_t sequences;
  int64_t max_sequences = 1;
  int64_t heads = 4;
  int64_t group = 2;
  int64_t head_dim = 8;
  int64_t window = 0;
  bool is_deterministic = true;
  int64_t scratch_kib;
};

// Compares bf16 through cuDNN with fp32, which is always chunked.
void check_fused_attention(const FusedCase& each) {
  CAPTURE(each.length, each.window, each.is_deterministic);
  Bench b(DType::kBFloat16, each.scratch_kib << 10);
  b.kernels.prepare_attention({{each.max_sequences, each.length, each.heads, each.group, each.head_dim,
                                each.window, true, each.is_deterministic}});
  REQUIRE_THAT(b.notices, !has("chunked"));
  const AttentionShape shape{each.length, each.heads, 1 / std::sqrt(static_cast<float>(each.head_dim)),
                             each.group, each.window};
  const int64_t rows = each.sequences * each.length, width = each.heads * each.head_dim;
  const auto run = [&](const Tensor& qkv, const Tensor& d_out) {
    const auto fresh = [&](int64_t cols) {
      return qkv.dtype == b.working ? b.poisoned(rows, cols) : b.poisoned32(rows, cols);
    };
    const Tensor out = fresh(width), d_qkv = fresh(qkv.cols), log_sum_exp = b.poisoned32(rows, shape.heads);
    b.kernels.attention(qkv, shape, out, log_sum_exp);
    b.kernels.attention_backward(qkv, out, log_sum_exp, d_out, shape, d_qkv);
    return std::array{out, log_sum_exp, d_qkv};
  };
  const Tensor qkv = b.random(rows, row_width(shape, each.head_dim)), d_out = b.random(rows, width);
  const auto fused = run(qkv, d_out), again = run(qkv, d_out);
  const auto chunked = run(b.put32(b.get(qkv), rows), b.put32(b.get(d_out), rows));
  for (size_t i = 0; i < fused.size(); ++i) {
    b.check(fused[i], b.get(chunked[i]));
    if (each.is_deterministic) CHECK(b.buffers.checksum_of(fused[i]) == b.buffers.checksum_of(again[i]));
  }
}

}  // namespace

TEST_CASE("causal attention and its gradient", "[device]") {
  using Case = std::array<int64_t, 5>;  // length, head width, scratch memory in KiB, group, window
  const Case each = GENERATE(Case{1, 3, 128, 1}, Case{32, 3, 128, 1}, Case{32, 40, 128, 1},
                             Case{75, 40, 40, 1}, Case{75, 3, 80, 1}, Case{1, 32, 4096, 1},
                             Case{75, 40, 4096, 1}, Case{261, 32, 1600, 1}, Case{75, 6, 128, 2},
                             Case{75, 40, 40, 3, 7}, Case{32, 8, 4096, 1, 1}, Case{200, 8, 1600, 2, 70});
  const auto test = [&](Bench& b) {
    const int64_t head_width = each[1], heads = each[3] == 1 ? 3 : 6;
    const AttentionShape shape{each[0], heads, 0.2F, each[3], each[4]};
    check_attention(b, shape, 2 * each[0], head_width);
  };
  on_every_device(test, each[2] << 10);
}

TEST_CASE("packed sequences attend only within themselves", "[device]") {
  const int64_t window = GENERATE(0, 20);
  const bool is_fused = GENERATE(false, true);
  // Three padded lengths, and more of the shortest than a GPU regroups at once.
  const std::vector<int32_t> lengths = {1, 130, 64, 7, 65, 2, 33, 5, 100};
  const auto test = [&](Bench& b) {
    constexpr int64_t kLongest = 130, kRegrouped = 200, kHeads = 4, kHeadDim = 8;
    AttentionShape shape{kLongest, kHeads, 0.3F, 2, window, lengths};
    const RegroupedRow row{kHeads, 2, kHeadDim, size_of(b.working), true};
    const Tensor memory = b.poisoned32(1, ceil_div(kRegroupingSlackBytes + kRegrouped * row.bytes(), 4));
    shape.regrouping = {memory.data, DType::kByte, 1, memory.bytes()};
    std::vector<AttentionProblem> problems;
    for (const int64_t length : padded_lengths(kLongest))
      problems.push_back({kRegrouped / length, length, kHeads, 2, kHeadDim, window});
    if (is_fused) b.kernels.prepare_attention(problems);
    check_attention(b, shape, std::accumulate(lengths.begin(), lengths.end(), 0), kHeadDim);
  };
  on_every_device(test, 4 << 20);
}

TEST_CASE("cuDNN's attention agrees with the chunked one however it is tiled", "[.][emulated device]") {
  const auto each = GENERATE(
      // Whole sequences: several at once with a repeat, fewer than were prepared for, and some heads at a
      // time.
      FusedCase{.length = 40, .sequences = 5, .max_sequences = 5, .scratch_kib = 1800},
      FusedCase{.length = 30, .sequences = 2, .max_sequences = 4, .window = 7, .scratch_kib = 4096},
      FusedCase{.length = 20, .sequences = 3, .max_sequences = 8, .scratch_kib = 8192},
      FusedCase{.length = 130, .sequences = 1, .scratch_kib = 800},
      // Tiles: with a longer last block, with a window that begins within a block, and not deterministic.
      FusedCase{.length = 385, .sequences = 2, .scratch_kib = 900},
      FusedCase{.length = 520, .sequences = 1, .window = 300, .scratch_kib = 1500},
      FusedCase{.length = 384, .sequences = 1, .is_deterministic = false, .scratch_kib = 420});
  check_fused_attention(each);
}

TEST_CASE("cuDNN's attention agrees with the chunked one at full size, and repeats bit for bit",
          "[.][real device]") {
  FusedCase each = GENERATE(
      FusedCase{.length = 1024, .sequences = 3, .group = 1, .scratch_kib = 16 << 10},
      FusedCase{.length = 1024, .sequences = 3, .max_sequences = 3, .scratch_kib = 64 << 10},
      FusedCase{.length = 1024, .sequences = 3, .window = 300, .scratch_kib = 64 << 10},
      FusedCase{.length = 9000, .sequences = 1, .head_dim = 128, .scratch_kib = 256 << 10},
      FusedCase{.length = 9000, .sequences = 1, .window = 4096, .scratch_kib = 256 << 10},
      FusedCase{.length = 9000, .sequences = 1, .is_deterministic = false, .scratch_kib = 256 << 10});
  each.heads = 8;
  each.head_dim = std::max<int64_t>(each.head_dim, 64);
  check_fused_attention(each);
}

TEST_CASE("attention through a cache, in passes of any size, equals that over whole sequences", "[device]") {
  using Case = std::array<int64_t, 3>;  // head width, group, window
  const Case each = GENERATE(Case{6, 1}, Case{64, 3}, Case{40, 2, 19});
  on_every_device([&](Bench& b) {
    constexpr int64_t kLength = 75, kPlaces = 240;
    const AttentionShape shape{kLength, 6, 0.2F, each[1], each[2]};
    const int64_t width = 6 * each[0], all = row_width(shape, each[0]);
    const Values qkv = b.get(b.random(2 * kLength, all)), expected = reference_attention(qkv, shape, each[0]);
    const Values stale = b.draw(kPlaces * (all - width), 1e3F);
    const Tensor entries = b.put(stale, kPlaces);
    std::array<int32_t, 2> done = {};
    for (const auto& counts : {std::array{1, 0}, {37, 17}, {1, 1}, {0, 56}, {35, 0}, {1, 1}}) {
      std::vector<int64_t> rows;
      std::vector<int32_t> places, positions;
      for (const int sequence : {0, 1}) {
        for (int i = 0; i < counts[sequence]; ++i) {
          rows.push_back(sequence * kLength + done[sequence]);
          places.push_back(2 - 2 * sequence);
          positions.push_back(done[sequence]++);
        }
      }
      const int64_t count = std::ssize(rows);
      const Tensor out = b.poisoned(count, width);
      b.kernels.attend_to_cache(b.put(rows_of(qkv, all, rows), count), shape,
                                {entries, 3, b.buffers.make(places, count), b.buffers.make(positions, count)},
                                out);
      b.check(out, rows_of(expected, width, rows));
    }
  });
}

TEST_CASE("RoPE rotates all or part of each query and key head, and rotates them back", "[device]") {
  const int64_t half = GENERATE(3, 32);
  const int64_t head_dim = 2 * half + GENERATE(0, 3, 16);
  const bool backward = GENERATE(false, true);
  on_every_device([&](Bench& b) {
    const AttentionShape shape{5, 4, 1, 2};
    const int64_t all = row_width(shape, head_dim);
    const std::vector<int32_t> positions = {8, 0, 3, 3, 7, 1, 2, 6, 5, 4};
    const Tensor qkv = b.random(10, all), cos_sin = b.random32(9, 2 * half);
    const Values x = b.get(qkv), table = b.get(cos_sin);
    Values expected = x;
    for (int64_t t = 0; t < 10; ++t) {
      for (int64_t pair = 0; pair < 6 * half; ++pair) {
        const int64_t low = t * all + pair / half * head_dim + pair % half, high = low + half;
        const int64_t angle = positions[t] * 2 * half + pair % half;
        const double cosine = table[angle], sine = table[angle + half] * (backward ? -1 : 1);
        expected[low] = x[low] * cosine - x[high] * sine;
        expected[high] = x[high] * cosine + x[low] * sine;
      }
    }
    b.kernels.rope(qkv, shape, cos_sin, b.buffers.make(positions, 10), backward);
    b.check(qkv, expected);
  });
}

}  // namespace tlcoord::test
