// The nodes of `ai.fatops` as custom operators of ONNX Runtime, for its CPU and CUDA providers. docs/onnx.md has the
// format. Everything about a node comes from its operator's description.
#include <onnxruntime_c_api.h>

#include <algorithm>
#include <charconv>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fatops/c.h"

namespace {

constexpr uint32_t kApiVersion = 18;  // The first whose scratch buffers follow the stream.
constexpr int kFormatVersion = 1;
constexpr const char* kDomain = "ai.fatops";
constexpr const char* kThreadsEntry = "fatops.threads";
constexpr const char* kNodes[] = {"bias_act",       "correlation",     "deform_attn", "deform_attn_fused",
                                  "filtered_lrelu", "flow_projection", "upfirdn2d",   "filter_interpolation"};

// Both in the order of `fatops_dtype`.
constexpr ONNXTensorElementDataType kTypes[] = {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64};
constexpr const char* kFloatNames[] = {"float16", "bfloat16", "float32", "float64"};

// Every call of ONNX Runtime, with its failures as exceptions.
class Api {
 public:
  explicit Api(const OrtApi* table) : table_(table) {}

  const OrtApi* operator->() const { return table_; }

  void check(OrtStatus* status) const {
    if (status == nullptr) return;
    const std::string message = table_->GetErrorMessage(status);
    table_->ReleaseStatus(status);
    throw std::runtime_error(message);
  }

  bool succeeds(OrtStatus* status) const {
    if (status != nullptr) table_->ReleaseStatus(status);
    return status == nullptr;
  }

  // No exception may pass back into ONNX Runtime.
  template <class Work>
  OrtStatus* status_of(const Work& work) const noexcept {
    try {
      work();
      return nullptr;
    } catch (const std::invalid_argument& error) {
      return table_->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
    } catch (const std::exception& error) {
      return table_->CreateStatus(ORT_FAIL, error.what());
    }
  }

 private:
  const OrtApi* table_;
};

void check(fatops_code code) {
  if (code == FATOPS_INVALID_ARGUMENT) throw std::invalid_argument(fatops_last_error());
  if (code != FATOPS_OK) throw std::runtime_error(fatops_last_error());
}

// Reads through a getter that gives the size when it has no buffer. Empty if there is nothing of that name and type.
template <class Item, class Getter, class Owner>
std::vector<Item> read_items(const Api& api, Getter getter, const Owner* owner, const char* name) {
  size_t size = 0;
  if (!api.succeeds(getter(owner, name, nullptr, &size))) return {};
  std::vector<Item> items(size);
  api.check(getter(owner, name, items.data(), &size));
  return items;
}

// A node's attribute. An absent one has no items, and so takes the default.
class Items {
 public:
  Items(const Api& api, const OrtKernelInfo* info, const fatops_attribute& attribute) {
    const char* name = attribute.name;
    integers_ = read_items<int64_t>(api, api->KernelInfoGetAttributeArray_int64, info, name);
    if (int64_t integer = 0; api.succeeds(api->KernelInfoGetAttribute_int64(info, name, &integer))) {
      integers_ = {integer};
    }
    const std::vector<float> floats = read_items<float>(api, api->KernelInfoGetAttributeArray_float, info, name);
    reals_.assign(floats.begin(), floats.end());
    if (float real = 0; api.succeeds(api->KernelInfoGetAttribute_float(info, name, &real))) reals_ = {real};
    const std::vector<char> text = read_items<char>(api, api->KernelInfoGetAttribute_string, info, name);

    const bool is_text = attribute.type == FATOPS_CHOICE || attribute.type == FATOPS_DTYPE;
    const std::string wanted = is_text ? "STRING" : attribute.type == FATOPS_REAL ? "FLOAT" : "INT";
    const std::string given = !text.empty() ? "STRING" : !reals_.empty() ? "FLOAT" : integers_.empty() ? wanted : "INT";
    if (given != wanted) throw std::invalid_argument(name + (" must be of type " + wanted) + ", got " + given);
    if (!text.empty()) integers_ = {position_of(attribute, text.data())};
  }

  fatops_value value() const {
    if (reals_.empty()) return {integers_.size(), integers_.data()};
    return {reals_.size(), reals_.data()};
  }

 private:
  static int64_t position_of(const fatops_attribute& attribute, const std::string& text) {
    const bool is_dtype = attribute.type == FATOPS_DTYPE;
    const int64_t last = is_dtype ? int64_t{FATOPS_FLOAT64} : attribute.highest;
    std::string names;
    for (int64_t position = 0; position <= last; ++position) {
      const char* name = is_dtype ? kFloatNames[position] : attribute.choices[position];
      if (text == name) return position;
      names.append(name).append(", ");
    }
    throw std::invalid_argument(attribute.name + (" must be one of " + names) + "got '" + text + "'");
  }

  std::vector<int64_t> integers_;
  std::vector<double> reals_;
};

const OrtMemoryInfo* memory_of(const Api& api, const OrtValue* tensor) {
  const OrtMemoryInfo* memory = nullptr;
  api.check(api->GetTensorMemoryInfo(tensor, &memory));
  return memory;
}

fatops_view view_of(const Api& api, const std::string& name, const OrtValue* tensor) {
  fatops_view view{};
  view.rank = -1;
  if (tensor == nullptr) return view;
  OrtTensorTypeAndShapeInfo* shape = nullptr;
  api.check(api->GetTensorTypeAndShape(tensor, &shape));
  const std::shared_ptr<OrtTensorTypeAndShapeInfo> owner(shape, api->ReleaseTensorTypeAndShapeInfo);

  ONNXTensorElementDataType type{};
  api.check(api->GetTensorElementType(shape, &type));
  const auto* found = std::find(std::begin(kTypes), std::end(kTypes), type);
  if (found == std::end(kTypes)) {
    throw std::invalid_argument(name + " must be floating-point, int32 or int64, got ONNX type " +
                                std::to_string(type));
  }
  view.dtype = static_cast<int32_t>(found - kTypes);

  size_t rank = 0;
  api.check(api->GetDimensionsCount(shape, &rank));
  if (rank > std::size(view.sizes)) {
    throw std::invalid_argument(name + " must have at most 8 axes, got " + std::to_string(rank));
  }
  view.rank = static_cast<int32_t>(rank);
  api.check(api->GetDimensions(shape, view.sizes, rank));
  int64_t stride = 1;
  for (size_t axis = rank; axis-- > 0; stride *= view.sizes[axis]) view.strides[axis] = stride;

  // The API has no getter for constant data at this version.
  api.check(api->GetTensorMutableData(const_cast<OrtValue*>(tensor), &view.data));
  const OrtMemoryInfo* memory = memory_of(api, tensor);
  OrtMemoryInfoDeviceType kind{};
  api->MemoryInfoGetDeviceType(memory, &kind);
  if (kind == OrtMemoryInfoDeviceType_GPU) {
    view.device.kind = FATOPS_CUDA;
    api.check(api->MemoryInfoGetId(memory, &view.device.index));
  }
  return view;
}

// A call's workspace, from the provider's own allocator, which reuses it only in the stream's order.
struct Workspace {
  const Api& api;
  const OrtKernelContext* call;
  const OrtMemoryInfo* memory;
  OrtAllocator* allocator = nullptr;

  ~Workspace() {
    if (allocator != nullptr) api->ReleaseAllocator(allocator);
  }

  static void* allocate(void* state, fatops_device, size_t bytes) {
    auto& [api, call, memory, allocator] = *static_cast<Workspace*>(state);
    void* data = nullptr;
    if (allocator == nullptr && !api.succeeds(api->KernelContext_GetAllocator(call, memory, &allocator)))
      return nullptr;
    return api.succeeds(api->KernelContext_GetScratchBuffer(call, memory, bytes, &data)) ? data : nullptr;
  }

  static void release(void* state, fatops_device, void* data) {
    OrtAllocator* allocator = static_cast<Workspace*>(state)->allocator;
    allocator->Free(allocator, data);
  }
};

// An operator, for one provider and one dtype of its first input. ONNX Runtime takes the outputs' types from these.
struct CustomOp : OrtCustomOp {
  CustomOp(Api api, const fatops_operator& op, fatops_dtype dtype, const char* provider, int32_t threads);

  Api api;
  const fatops_operator& op;
  fatops_dtype dtype;
  const char* provider;
  int32_t threads;
};

// One node. It changes nothing once made, so runs of a session may overlap.
class Kernel {
 public:
  Kernel(const CustomOp& custom, const OrtKernelInfo* info) : custom_(custom) {
    for (size_t index = 0; index < custom.op.attribute_count; ++index) {
      items_.emplace_back(custom.api, info, custom.op.attributes[index]);
    }
    for (const Items& items : items_) values_.push_back(items.value());
  }

  OrtStatus* compute(OrtKernelContext* call) const {
    return custom_.api.status_of([&] { run(call); });
  }

 private:
  void run(OrtKernelContext* call) const {
    const Api& api = custom_.api;
    const fatops_operator& op = custom_.op;
    size_t input_count = 0, output_count = 0;
    api.check(api->KernelContext_GetInputCount(call, &input_count));
    api.check(api->KernelContext_GetOutputCount(call, &output_count));

    std::vector<const OrtValue*> tensors(op.input_count);
    std::vector<fatops_view> inputs, outputs(op.output_count);
    for (size_t index = 0; index < op.input_count; ++index) {
      if (index < input_count) api.check(api->KernelContext_GetInput(call, index, &tensors[index]));
      inputs.push_back(view_of(api, op.inputs[index].name, tensors[index]));
    }
    const fatops_arguments arguments{sizeof(arguments), inputs.data(),  inputs.size(), values_.data(),
                                     values_.size(),    outputs.data(), outputs.size()};
    check(fatops_infer(&op, &arguments));
    for (size_t index = 0; index < op.output_count; ++index) {
      OrtValue* tensor = nullptr;
      if (index < output_count) {
        api.check(api->KernelContext_GetOutput(call, index, outputs[index].sizes, outputs[index].rank, &tensor));
      }
      outputs[index] = view_of(api, op.outputs[index].name, tensor);
    }

    Workspace workspace{api, call, memory_of(api, tensors[0])};
    fatops_context context{};
    context.struct_size = sizeof(context);
    context.threads = custom_.threads;
    context.allocate = Workspace::allocate;
    context.release = Workspace::release;
    context.state = &workspace;
    if (inputs[0].device.kind == FATOPS_CUDA) api.check(api->KernelContext_GetGPUComputeStream(call, &context.stream));
    check(fatops_run(&op, &arguments, &context));
  }

  const CustomOp& custom_;
  std::vector<Items> items_;
  std::vector<fatops_value> values_;
};

const CustomOp& own(const OrtCustomOp* base) { return static_cast<const CustomOp&>(*base); }

OrtCustomOpInputOutputCharacteristic presence_of(const fatops_operand& operand) {
  return operand.is_optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

CustomOp::CustomOp(Api api, const fatops_operator& op, fatops_dtype dtype, const char* provider, int32_t threads)
    : OrtCustomOp{}, api(api), op(op), dtype(dtype), provider(provider), threads(threads) {
  version = kApiVersion;
  GetName = [](auto* base) { return own(base).op.name; };
  GetExecutionProviderType = [](auto* base) { return own(base).provider; };
  GetStartVersion = GetEndVersion = [](const OrtCustomOp*) { return kFormatVersion; };
  GetInputTypeCount = [](auto* base) { return own(base).op.input_count; };
  GetOutputTypeCount = [](auto* base) { return own(base).op.output_count; };
  GetInputCharacteristic = [](auto* base, size_t index) { return presence_of(own(base).op.inputs[index]); };
  GetOutputCharacteristic = [](auto* base, size_t index) { return presence_of(own(base).op.outputs[index]); };
  // The library checks the other inputs' dtypes, and checks a table's values too if it is on the host.
  GetInputType = [](auto* base, size_t index) {
    return index == 0 ? kTypes[own(base).dtype] : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  };
  GetInputMemoryType = [](auto* base, size_t index) {
    return own(base).op.inputs[index].kind == FATOPS_TABLE ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  // The only second output is a sum, which has at least 32 bits.
  GetOutputType = [](auto* base, size_t index) {
    return kTypes[index == 0 ? own(base).dtype : std::max(own(base).dtype, FATOPS_FLOAT32)];
  };
  CreateKernelV2 = [](auto* base, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return own(base).api.status_of([&] { *kernel = new Kernel(own(base), info); });
  };
  KernelComputeV2 = [](void* kernel, OrtKernelContext* call) { return static_cast<Kernel*>(kernel)->compute(call); };
  KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
}

// A kernel cannot ask for the session's own number of threads.
int32_t threads_of(const Api& api, const OrtSessionOptions* options) {
  const std::vector<char> entry = read_items<char>(api, api->GetSessionConfigEntry, options, kThreadsEntry);
  if (entry.empty()) return 0;
  int32_t threads = -1;
  const char* end = std::from_chars(entry.data(), &entry.back(), threads).ptr;
  if (end == &entry.back() && threads >= 0) return threads;
  throw std::invalid_argument(std::string(kThreadsEntry) + " must be an integer of at least 0, got '" + entry.data() +
                              "'");
}

// Sessions keep pointers to their domain and its operators, and may outlive static objects, so these are never freed.
OrtCustomOpDomain* domain_for(const Api& api, int32_t threads) {
  static std::mutex mutex;
  static auto& ops = *new std::deque<CustomOp>;
  static auto& domains = *new std::map<std::pair<const OrtApi*, int32_t>, OrtCustomOpDomain*>;
  const std::lock_guard lock(mutex);
  OrtCustomOpDomain*& known = domains[{api.operator->(), threads}];
  if (known != nullptr) return known;
  OrtCustomOpDomain* domain = nullptr;
  api.check(api->CreateCustomOpDomain(kDomain, &domain));
  for (const char* name : kNodes) {
    for (const char* provider : {"CPUExecutionProvider", "CUDAExecutionProvider"}) {
      for (const fatops_dtype dtype : {FATOPS_FLOAT16, FATOPS_BFLOAT16, FATOPS_FLOAT32, FATOPS_FLOAT64}) {
        ops.emplace_back(api, *fatops_find_operator(name), dtype, provider, threads);
        api.check(api->CustomOpDomain_Add(domain, &ops.back()));
      }
    }
  }
  return known = domain;
}

}  // namespace

extern "C" FATOPS_C_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* table = base->GetApi(kApiVersion);
  if (table == nullptr) return base->GetApi(1)->CreateStatus(ORT_FAIL, "fatops needs ONNX Runtime 1.18 or later");
  const Api api(table);
  return api.status_of([&] { api.check(api->AddCustomOpDomain(options, domain_for(api, threads_of(api, options)))); });
}
