#include "fatops/normalize_rows.h"

#include "core/checks.h"
#include "normalize_rows/problem.h"

namespace fatops {

using namespace detail;

Status normalize_rows(const View& features, const ChannelStatistics& statistics, const View& output,
                      const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const Device device = features.device;
    Operand("features", features).floating().rank(2, "[rows, C]");
    const int64_t channels = features.sizes[1];
    expect_in_range("the channels of features", channels, 0, 1 << 30);
    Operand("mean", statistics.mean).floating().shape({channels}).on(device);
    Operand("variance", statistics.variance).floating().shape({channels}).on(device);
    Operand::optional("weight", statistics.weight).floating().shape({channels}).on(device);
    Operand::optional("bias", statistics.bias).floating().shape({channels}).on(device);
    if (!(statistics.epsilon >= 0)) reject("epsilon must be at least 0, got ", statistics.epsilon);
    Operand("output", output).dtype(features.dtype).shape_of(features).on(device).writable();

    Call call(function, Operator::sparse_conv, features, context);
    const DType dtype = device.is_cuda() ? features.dtype : accumulator_dtype(features.dtype);
    const auto per_channel = [&](const View& view) { return any_floats(call.input(view)); };
    const normalization::Problem problem{dtype,
                                         channels > 0 ? features.sizes[0] : 0,
                                         static_cast<int>(channels),
                                         call.input(features, dtype).data,
                                         per_channel(statistics.mean),
                                         per_channel(statistics.variance),
                                         per_channel(statistics.weight),
                                         per_channel(statistics.bias),
                                         statistics.epsilon,
                                         call.output(output, dtype).data};
    return call.run([&](auto isa) { normalization::normalize_cpu<isa>(problem, call); },
                    [&] { normalization::normalize_cuda(problem, call); });
  });
}

}  // namespace fatops
