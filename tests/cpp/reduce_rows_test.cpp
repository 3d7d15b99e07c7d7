#include <algorithm>
#include <cmath>
#include <random>

#include "fixture.h"

namespace fatops::tests {
namespace {

struct Case {
  int64_t rows;
  int64_t volume;
  int64_t target_rows;
  int64_t channels;
};

// One link in three is absent: negative, or just beyond the last target.
Tensor random_targets(const Case& shape, unsigned seed) {
  std::mt19937 random(seed);
  Tensor targets({shape.rows, shape.volume});
  for (double& target : targets.values) {
    const bool is_absent = random() % 3 == 0 || shape.target_rows == 0;
    const auto absent = random() % 2 == 0 ? -1 : shape.target_rows;
    target = static_cast<double>(is_absent ? absent : static_cast<int64_t>(random() % shape.target_rows));
  }
  return targets;
}

// The result and both gradients, link by link.
struct Reference {
  Tensor output, grad_features, grad_factors;

  Reference(const Case& shape, const Tensor& targets, Direction direction, Reduction reduction, const Tensor& features,
            const Tensor& weights, const Tensor& factors, const Tensor& grad)
      : output(grad.sizes), grad_features(features.sizes), grad_factors({shape.volume, shape.channels}) {
    const int64_t channels = shape.channels;
    std::vector<std::vector<std::pair<int64_t, int64_t>>> lists(grad.sizes[0]);  // Links and their input rows.
    for (int64_t link = 0; link < targets.count(); ++link) {
      const auto target = static_cast<int64_t>(targets[link]), row = link / shape.volume;
      if (target < 0 || target >= shape.target_rows) continue;
      const bool gathers = direction == Direction::gather;
      lists[gathers ? row : target].emplace_back(link, gathers ? target : row);
    }
    for (int64_t element = 0; element < output.count(); ++element) {
      const int64_t channel = element % channels;
      const auto& list = lists[element / channels];
      const auto winner = std::max_element(list.begin(), list.end(), [&](auto a, auto b) {
        const double first = features[a.second * channels + channel], second = features[b.second * channels + channel];
        return first < second || (std::isnan(second) && !std::isnan(first));
      });
      for (const auto& [link, row] : list) {
        if (reduction == Reduction::max && link != winner->first) continue;
        const int64_t input = row * channels + channel, factor = link % shape.volume * channels + channel;
        const double share = reduction == Reduction::mean ? 1 / static_cast<double>(list.size()) : 1;
        const double scale = weights.count() > 0 ? weights[link] : share;
        const double by = factors.count() > 0 ? factors[factor] : 1;
        output[element] += features[input] * by * scale;
        grad_features[input] += grad[element] * by * scale;
        grad_factors[factor] += grad[element] * features[input] * scale;
      }
    }
  }
};

class ReduceRows : public TargetTest {
 protected:
  // With `spoils`, about one element in 40 is NaN or infinite.
  Tensor operand(const Sizes& sizes, unsigned seed) const {
    Tensor tensor = random_tensor(sizes, seed);
    Draw draw(seed);
    for (double& value : tensor.values) {
      if (spoils && draw.one_in(40)) value = draw.one_of({NAN, INFINITY, -INFINITY});
    }
    return tensor;
  }

  void check_case(const Case& shape, Direction direction, Reduction reduction, bool weighted) {
    SCOPED_TRACE(testing::Message() << shape.rows << " x " << shape.volume << " links to " << shape.target_rows << ", "
                                    << shape.channels << " channels, direction " << static_cast<int>(direction)
                                    << ", reduction " << static_cast<int>(reduction) << ", weighted " << weighted);
    const bool gathers = direction == Direction::gather;
    const Tensor targets = random_targets(shape, 7);
    const Tensor features = operand({gathers ? shape.target_rows : shape.rows, shape.channels}, 1);
    const Tensor grad = operand({gathers ? shape.rows : shape.target_rows, shape.channels}, 2);
    const Tensor weights = weighted ? operand(targets.sizes, 3) : Tensor{};
    const Tensor factors = weighted ? operand({shape.volume, shape.channels}, 4) : Tensor{};
    const Reference expected(shape, targets, direction, reduction, features, weights, factors, grad);

    const OwnedRowLinks links(run, to_array(targets, DType::i32, device()), shape.target_rows,
                              weighted ? to_array(weights, DType::f32, device()) : Array{});
    const RowReduction how{links, direction, reduction};
    const Operand x = input(features), result = output(grad.sizes);
    const Operand channel_weights = weighted ? input(factors, DType::f32) : Operand{};
    const Operand record = output({grad.sizes[0], reduction == Reduction::max ? shape.channels : 1}, DType::i32);
    run(reduce_rows, x, channel_weights, how, result, record);
    EXPECT_TRUE(is_close(result, expected.output));

    const Operand grad_x = output(features.sizes),
                  grad_factors = weighted ? output(factors.sizes, DType::f32) : Operand{};
    run(reduce_rows_backward, x, channel_weights, how, record, input(grad), ReduceRowsGradients{grad_x, grad_factors});
    EXPECT_TRUE(is_close(grad_x, expected.grad_features));
    if (weighted) {
      EXPECT_TRUE(is_close(grad_factors, expected.grad_factors));
    }
  }

  void check_every_mode(const Case& shape) {
    for (const Direction direction : {Direction::gather, Direction::scatter}) {
      for (const Reduction reduction : {Reduction::sum, Reduction::mean, Reduction::max}) {
        check_case(shape, direction, reduction, false);
      }
      check_case(shape, direction, Reduction::sum, true);
    }
  }

  bool spoils = false;
};

TEST_P(ReduceRows, MatchesTheReferenceOnShortLists) {
  for (const Case& shape : {Case{70, 9, 50, 16}, Case{90, 1, 100, 3}}) check_every_mode(shape);
}

TEST_P(ReduceRows, MatchesTheReferenceOnListsThatAreCutIntoPieces) {
  for (const Case& shape : {Case{2500, 1, 2, 8}, Case{2, 300, 40, 3}}) check_every_mode(shape);
}

TEST_P(ReduceRows, NonFiniteValuesReachOnlyTheResultsThatDependOnThem) {
  spoils = true;
  for (const Case& shape : {Case{70, 9, 50, 16}, Case{12, 3, 20, 19}, Case{2, 300, 6, 24}}) check_every_mode(shape);
}

TEST_P(ReduceRows, EmptyOperandsGiveZeros) {
  for (const Case& shape : {Case{0, 3, 4, 8}, Case{4, 3, 0, 8}, Case{4, 3, 4, 0}}) check_every_mode(shape);
}

TEST_P(ReduceRows, MatchesOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const int volume = draw.size(30);
    const Case shape{draw.size(2000 / volume), volume, draw.size(100), draw.size(40)};
    const Direction direction = draw.one_of({Direction::gather, Direction::scatter});
    const Reduction reduction = draw.one_of({Reduction::sum, Reduction::mean, Reduction::max});
    check_case(shape, direction, reduction, reduction == Reduction::sum && draw.one_in(2));
  });
}

FATOPS_TEST_EVERY_DTYPE(ReduceRows);

class RowLinking : public TargetTest {};

TEST_P(RowLinking, GroupsLinksByTargetInAscendingOrder) {
  const OwnedRowLinks links(run, to_array({{3, 2}, {2, -1, 0, 2, 9, 2}}, DType::i32, device()), 4);
  EXPECT_TRUE(is_close(links.starts, {{5}, {0, 1, 1, 4, 4}}));
  EXPECT_TRUE(is_close(links.entries, {{6}, {2, 0, 3, 5, 1, 4}}));
}

// A GPU has another sort for more than 2^19 items.
TEST_P(RowLinking, GroupsManyLinks) {
  constexpr int kTargets = 1000, kEach = 525, kLinks = kTargets * kEach;
  Tensor targets({kLinks, 1}), entries({kLinks});
  for (int link = 0; link < kLinks; ++link) {
    targets[link] = link % kTargets;
    entries[link % kTargets * kEach + link / kTargets] = link;
  }
  EXPECT_TRUE(is_close(OwnedRowLinks(run, to_array(targets, DType::i32, device()), kTargets).entries, entries));
}

TEST_P(RowLinking, DamagedGroupsCountAsAbsent) {
  const Array targets = to_array({{2, 1}, {0, 1}}, DType::i32, device());
  const Array starts = to_array({{3}, {-5, 1, 1000}}, DType::i32, device());
  const Operand entries = to_array({{2}, {77, 1}}, DType::i32, device()), result = output({2, 1});
  const RowReduction how{{targets, {}, starts, entries}, Direction::scatter};
  run(reduce_rows, input({{2, 1}, {3, 5}}), View{}, how, result, View{});
  EXPECT_TRUE(is_close(result, {{2, 1}, {0, 5}}));
}

TEST_P(RowLinking, RefusesOperandsThatDoNotFit) {
  const Operand targets = to_array({{2, 1}, {0, 1}}, DType::i32, device()), x = input(Tensor({2, 4}));
  const Operand result = output({2, 4}), factors = input(Tensor({1, 4}));
  const auto status = [&](const View& channel_weights, const RowReduction& how, const View& to) {
    return reduce_rows(x, channel_weights, how, to, {}, {});
  };
  EXPECT_TRUE(is_rejected(status({}, {{targets}}, output({3, 4})), "output must have shape [2, 4], got [3, 4]"));
  EXPECT_TRUE(is_rejected(status({}, {{targets}, Direction::scatter}, result), "links.starts must be an array"));
  EXPECT_TRUE(is_rejected(status(x, {{targets}}, result), "channel_weights must have shape [1, 4], got [2, 4]"));
  EXPECT_TRUE(is_rejected(status(factors, {{targets}, Direction::gather, Reduction::max}, result), "must be a sum"));
  const RowReduction mean{{targets}, Direction::scatter, Reduction::mean};
  EXPECT_TRUE(is_rejected(reduce_rows_backward({}, {}, mean, {}, x, {result}, {}), "record must be an array"));
}

FATOPS_TEST_ONE_DTYPE(RowLinking);

}  // namespace
}  // namespace fatops::tests
