// The workloads of sparse convolution and of building its maps, on the shell.
#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>

#include "fatops/owned_maps.h"
#include "workload.h"

namespace fatops::bench {
namespace {

using Point = std::array<int32_t, 4>;

/// The integer points between two spheres, shifted so that none is negative, in lexicographic order.
std::vector<Point> shell(double inner, double outer) {
  const auto reach = static_cast<int32_t>(outer);
  std::vector<Point> points;
  for (int32_t x = -reach; x <= reach; ++x) {
    for (int32_t y = -reach; y <= reach; ++y) {
      for (int32_t z = -reach; z <= reach; ++z) {
        const double squared = x * x + y * y + z * z;
        if (squared >= inner * inner && squared < outer * outer) points.push_back({0, x + reach, y + reach, z + reach});
      }
    }
  }
  return points;
}

/// The maps of one layer, from the cloud to its cells of side `stride`. Their sizes depend on the data, so they are
/// built by their typed functions.
class MapBuilding : public Workload {
 public:
  MapBuilding(const Case& item, Device device)
      : run_(device),
        stride_(item.integer("stride")),
        training_(item.flag("training")),
        points_(shell(item.numbers.at("shell")[0], item.numbers.at("shell")[1])),
        source_(Array::from_host(points_.data(), DType::i32, device, {static_cast<int64_t>(points_.size()), 4})),
        cell_(Array::from_host(std::vector<int64_t>(3, stride_).data(), DType::i64, Device::cpu(), {3})),
        displacements_(cube_displacements(3, item.integer("kernel"))),
        fine_(run_, {source_, {}, {}}),
        coarse_(stride_ == 1 ? fine_ : OwnedCoordinateMap(run_, {source_, cell_, {}})),
        coarse_room_(DType::i32, device, {fine_.rows(), 4}),
        map_(run_, fine_, coarse_, displacements_) {
    std::vector<int64_t> negated = displacements_.to_host<int64_t>();
    for (int64_t& value : negated) value = -value;
    negated_ = Array::from_host(negated.data(), DType::i64, Device::cpu(), {volume(), 3});
    const std::vector<int32_t> counts = downloaded(map().pairs.counts);
    pairs_ = std::accumulate(counts.begin(), counts.end(), 0.0);
  }

  /// Builds everything again in the same arrays, so that allocation is not timed.
  void forward() override {
    int64_t rows = 0;
    run_(build_coordinate_map, CoordinateSource{source_, {}, {}}, fine_,
         CoordinateIndices{fine_.unique_index, fine_.inverse}, &rows);
    if (stride_ > 1) {
      run_(build_coordinate_map, CoordinateSource{source_, cell_, {}}, CoordinateMap{coarse_room_, coarse_.table},
           CoordinateIndices{{}, coarse_.inverse}, &rows);
    }
    run_(find_neighbors, coarse_.coordinates, fine_, displacements_, map().forward);
    if (!training_) return;
    // A submanifold map, mirrored, is its own reverse.
    if (stride_ > 1) run_(find_neighbors, fine_.coordinates, coarse_, negated_, map().backward);
    run_(list_pairs, map().forward.neighbors, map().pairs);
  }

  void backward() override {}
  bool is_cold() const override { return false; }

  void verify() override {
    const std::vector<int32_t> outputs = downloaded(coarse_.coordinates);
    const std::vector<int32_t> neighbors = downloaded(map().forward.neighbors);
    const std::vector<int64_t> shifts = displacements_.to_host<int64_t>();
    double found = 0;
    for (int64_t row = 0; row < coarse_.rows(); ++row) {
      for (int64_t offset = 0; offset < volume(); ++offset) {
        Point wanted{};
        for (int axis = 0; axis < 3; ++axis) {
          wanted[axis + 1] = outputs[4 * row + axis + 1] + static_cast<int32_t>(shifts[3 * offset + axis]);
        }
        const auto place = std::lower_bound(points_.begin(), points_.end(), wanted);
        const int64_t expected = place != points_.end() && *place == wanted ? place - points_.begin() : -1;
        if (neighbors[row * volume() + offset] != expected) throw std::runtime_error("a neighbour is wrong");
        if (expected >= 0) ++found;
      }
    }
    if (found != pairs_ || found < static_cast<double>(points_.size())) throw std::runtime_error("pairs are missing");
  }

  Cost cost(bool /*of_backward*/) const override { return {static_cast<double>(source_.bytes()) + 8 * pairs_, 0}; }

  const KernelMap& map() const { return map_.map(); }
  int64_t volume() const { return displacements_.view().sizes[0]; }
  double pairs() const { return pairs_; }

  static std::vector<int32_t> downloaded(const View& indices) {
    std::vector<int32_t> host(static_cast<size_t>(indices.count()));
    check(copy_bytes(host.data(), Device::cpu(), indices.data, indices.device, host.size() * sizeof(int32_t)));
    return host;
  }

 private:
  Runner run_;
  int32_t stride_;
  bool training_;
  std::vector<Point> points_;
  Array source_, cell_, displacements_, negated_;
  OwnedCoordinateMap fine_, coarse_;
  Array coarse_room_;  ///< A map is built in an array with a row for every point.
  OwnedKernelMap map_;
  double pairs_ = 0;
};

/// One layer whose map is already built. The backward pass gives both gradients.
class SparseConv : public Workload {
 public:
  SparseConv(const Case& item, Device device)
      : maps_(item, device), map_(item.flag("transposed") ? maps_.map().transposed() : maps_.map()) {
    const int64_t inputs = item.integer("inputs");
    const int64_t outputs = item.integer("outputs");
    features_ = Tensor(item.dtype, device, {map_.backward.neighbors.sizes[0], inputs});
    grad_output_ = Tensor(item.dtype, device, {map_.forward.neighbors.sizes[0], outputs});
    weight_ = Tensor(item.dtype, device, {maps_.volume(), inputs, outputs});
    for (Tensor* tensor : {&features_, &weight_, &grad_output_}) tensor->randomize(random_);
    forward_ = Launch("sparse_conv",
                      {{"features", features_},
                       {"weight", weight_},
                       {"neighbors", map_.forward.neighbors},
                       {"order", map_.forward.order}},
                      {{"mirrored", map_.forward.mirrored}});
    backward_ = Launch("sparse_conv_backward",
                       {{"grad_output", grad_output_},
                        {"features", features_},
                        {"weight", weight_},
                        {"neighbors", map_.forward.neighbors},
                        {"reverse_neighbors", map_.backward.neighbors},
                        {"reverse_order", map_.backward.order},
                        {"pair_inputs", map_.pairs.inputs},
                        {"pair_outputs", map_.pairs.outputs},
                        {"pair_counts", map_.pairs.counts}},
                       {{"reverse_mirrored", map_.backward.mirrored}});
  }

  bool is_cold() const override { return false; }

  void verify() override {
    const Tensor result = forward_.output(0).downloaded();
    const std::vector<int32_t> neighbors = MapBuilding::downloaded(map_.forward.neighbors);
    const int64_t inputs = weight_.size(1);
    const int64_t outputs = weight_.size(2);
    Agreement output;
    for (int sample = 0; sample < kSamples; ++sample) {
      const int64_t row = pick(random_, result.size(0));
      const int64_t column = pick(random_, outputs);
      double sum = 0;
      for (int64_t offset = 0; offset < maps_.volume(); ++offset) {
        const int64_t neighbor = neighbors[row * maps_.volume() + offset];
        for (int64_t channel = 0; neighbor >= 0 && channel < inputs; ++channel) {
          sum += double{features_.host()[neighbor * inputs + channel]} *
                 weight_.host()[(offset * inputs + channel) * outputs + column];
        }
      }
      output.add(result.host()[row * outputs + column], sum);
    }
    output.require("output", result.dtype());
    require_adjoint("the features' gradient", grad_output_, result, backward_.output(0).downloaded(), features_);
    require_adjoint("the weight's gradient", grad_output_, result, backward_.output(1).downloaded(), weight_);
  }

  Cost cost(bool of_backward) const override {
    const double factor = of_backward ? 2 : 1;
    return {factor * (features_.bytes() + weight_.bytes()) + grad_output_.bytes() + 4 * maps_.pairs(),
            factor * 2 * maps_.pairs() * static_cast<double>(weight_.size(1) * weight_.size(2))};
  }

 private:
  Random random_ = repeatable_random();
  MapBuilding maps_;
  KernelMap map_;
  Tensor features_, weight_, grad_output_;
};

const Family kSparseConv("sparse_conv", make_workload<SparseConv>);
const Family kMapBuilding("sparse_conv_map", make_workload<MapBuilding>);

}  // namespace
}  // namespace fatops::bench
