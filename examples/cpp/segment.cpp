// Labels scans with a recorded network, on the first GPU or else on the CPU. This needs no nvcc and no CUDA header.
//
//     segment [--threads N] [--frames N] NETWORK VOXEL_SIZE SCAN... > LABELS
//
// A scan is text with a point on each line: its position, and then the network's input channels, which default to 1.
// Several scans make a batch. It prints a line for each row of the network's first result: the voxel's coordinates
// unless the result has a row for each point, then the label, then all the scores.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "fatops/image.h"
#include "fatops/owned_network.h"

namespace {

using fatops::Array;
using fatops::Device;
using fatops::DType;
using fatops::View;

struct Options {
  int threads = 1;  // They share the network, and must all get the same bits.
  int frames = 1;   // That each thread runs and times, after a first one.
  std::vector<std::string> rest;
};

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (size_t index = 0; index < words.size(); ++index) {
    int* count = words[index] == "--threads"  ? &options.threads
                 : words[index] == "--frames" ? &options.frames
                                              : nullptr;
    if (count != nullptr && index + 1 < words.size()) {
      *count = static_cast<int>(std::clamp(std::strtol(words[++index].c_str(), nullptr, 10), 0L, 1L << 20));
    } else {
      options.rest.push_back(words[index]);
    }
  }
  if (options.rest.size() < 3 || options.threads < 1 || options.frames < 1 ||
      !(std::strtod(options.rest[1].c_str(), nullptr) > 0))
    throw std::invalid_argument("usage: segment [--threads N] [--frames N] NETWORK VOXEL_SIZE SCAN... > LABELS");
  return options;
}

struct Cloud {
  int64_t points = 0;
  std::vector<double> positions;  // In voxels, after the batch index.
  std::vector<float> features;
};

void add_scan(const std::string& path, int batch, double voxel_size, const fatops::NetworkInfo& info, Cloud& cloud) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  const auto axes = static_cast<size_t>(info.dimension), columns = axes + info.channels;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    std::istringstream words(line);
    std::vector<double> values{std::istream_iterator<double>(words), {}};
    if (values.empty() && words.eof()) continue;
    if (!words.eof() || (values.size() != axes && values.size() != columns)) {
      throw std::runtime_error("line " + std::to_string(number) + " of " + path + " must have " + std::to_string(axes) +
                               " or " + std::to_string(columns) + " numbers");
    }
    values.resize(columns, 1);
    cloud.positions.push_back(batch);
    for (size_t axis = 0; axis < axes; ++axis) cloud.positions.push_back(values[axis] / voxel_size);
    cloud.features.insert(cloud.features.end(), values.begin() + info.dimension, values.end());
    ++cloud.points;
  }
}

// A network takes coordinates of the kind with which it was recorded. It refuses those that do not fit int32.
Array coordinates_of(const Cloud& cloud, const fatops::NetworkInfo& info, Device device) {
  const std::vector<int64_t> sizes{cloud.points, 1 + info.dimension};
  if (info.coordinate_dtype == DType::f64) return Array::from_host(cloud.positions.data(), DType::f64, device, sizes);
  if (info.coordinate_dtype != DType::i32) {
    const std::vector<float> narrow(cloud.positions.begin(), cloud.positions.end());
    return Array::from_host(narrow.data(), DType::f32, device, sizes);
  }
  std::vector<int64_t> cells;
  cells.reserve(cloud.positions.size());
  for (const double position : cloud.positions)
    cells.push_back(static_cast<int64_t>(std::floor(std::clamp(position, -1e18, 1e18))));
  return Array::from_host(cells.data(), DType::i64, device, sizes);
}

template <typename T>
std::vector<T> to_host(const View& view, void* stream) {
  std::vector<T> elements(view.count());
  fatops::check(
      fatops::copy_bytes(elements.data(), Device::cpu(), view.data, view.device, elements.size() * sizeof(T), stream));
  return elements;
}

// Of a 16-bit float with that many bits of mantissa.
double value_of(uint16_t bits, int mantissa_bits) {
  const int all_ones = 0x7fff >> mantissa_bits, exponent = bits >> mantissa_bits & all_ones;
  const int mantissa = bits & ((1 << mantissa_bits) - 1), leading = exponent > 0 ? 1 << mantissa_bits : 0;
  double size = std::ldexp(leading + mantissa, std::max(exponent, 1) - all_ones / 2 - mantissa_bits);
  if (exponent == all_ones) size = mantissa == 0 ? HUGE_VAL : NAN;
  return bits >> 15 != 0 ? -size : size;
}

std::vector<double> scores_of(const View& features, void* stream) {
  if (features.dtype == DType::f64) return to_host<double>(features, stream);
  std::vector<double> scores;
  if (features.dtype == DType::f32) {
    for (const float score : to_host<float>(features, stream)) scores.push_back(score);
  } else {
    for (const uint16_t bits : to_host<uint16_t>(features, stream))
      scores.push_back(value_of(bits, features.dtype == DType::f16 ? 10 : 7));
  }
  return scores;
}

struct Result {
  int64_t rows;
  std::vector<double> scores;
  std::vector<int32_t> coordinates;
  double milliseconds;
};

Result run_frames(const fatops::OwnedNetwork& network, const fatops::Frame& frame, int frames) {
  fatops::Context context;
  context.stream = reinterpret_cast<void*>(2);  // cudaStreamPerThread. The CPU ignores it.
  fatops::NetworkRunner run(network, context);
  const auto finish_frame = [&] {
    const fatops::NetworkOutput output = run(frame)[0];
    fatops::check(fatops::synchronize(frame.features.device, context.stream));
    return output;
  };
  fatops::NetworkOutput output = finish_frame();  // The first one allocates.
  const auto start = std::chrono::steady_clock::now();
  for (int count = 0; count < frames; ++count) output = finish_frame();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  return {output.features.sizes[0], scores_of(output.features, context.stream),
          to_host<int32_t>(output.map.coordinates, context.stream), time.count() / frames};
}

void write(const Result& result, std::ostream& file) {
  file.precision(9);
  for (int64_t row = 0; row < result.rows; ++row) {
    const auto columns = static_cast<int64_t>(result.coordinates.size()) / result.rows;
    const auto channels = static_cast<int64_t>(result.scores.size()) / result.rows;
    for (int64_t column = 0; column < columns; ++column) file << result.coordinates[row * columns + column] << ' ';
    const auto scores = result.scores.begin() + row * channels;
    file << std::max_element(scores, scores + channels) - scores;
    std::for_each(scores, scores + channels, [&](double score) { file << ' ' << score; });
    file << '\n';
  }
  if (!file.flush()) throw std::runtime_error("cannot write the labels");
}

bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace

int main(int argc, char** argv) try {
  const Options options = parse({argv + 1, argv + argc});
  const Device device = fatops::cuda_device_count() > 0 ? Device::cuda() : Device::cpu();
  const fatops::OwnedNetwork network(options.rest[0], device);
  const fatops::NetworkInfo& info = network.info();

  Cloud cloud;
  for (size_t index = 2; index < options.rest.size(); ++index)
    add_scan(options.rest[index], static_cast<int>(index - 2), std::stod(options.rest[1]), info, cloud);
  const Array features = Array::from_host(cloud.features.data(), DType::f32, device, {cloud.points, info.channels});
  const Array coordinates = coordinates_of(cloud, info, device);

  std::vector<std::future<Result>> threads(options.threads);
  for (auto& thread : threads)
    thread = std::async(std::launch::async, run_frames, network, fatops::Frame{features, coordinates}, options.frames);
  const Result result = threads[0].get();
  for (size_t index = 1; index < threads.size(); ++index) {
    const Result other = threads[index].get();
    if (other.coordinates != result.coordinates ||
        !std::equal(other.scores.begin(), other.scores.end(), result.scores.begin(), result.scores.end(), is_same))
      throw std::runtime_error("two threads got different results");
  }
  write(result, std::cout);
  std::fprintf(stderr, "%lld points, %lld rows, %.2f ms a frame on the %s, the same bits in %d thread(s)\n",
               static_cast<long long>(cloud.points), static_cast<long long>(result.rows), result.milliseconds,
               device.is_cuda() ? "GPU" : "CPU", options.threads);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "segment: %s\n", error.what());
  return 1;
}
