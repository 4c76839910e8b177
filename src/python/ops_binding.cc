#include <algorithm>
#include <mutex>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "python/arguments.h"

namespace forerun::python {
namespace {

// A back end that Python's threads share.
class Device {
 public:
  Device(int threads, std::optional<int> gpu)
      : backend_(gpu ? make_cuda_backend(threads, *gpu) : make_cpu_backend(threads)) {
    ops_.merge(layer_ops());
  }

  void run(const std::string& op, std::uintptr_t stream, bool is_settled, const py::kwargs& given) {
    const Arguments arguments(given);
    const WithoutGil released;
    const std::scoped_lock lock(mutex_);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    backend_->use_stream(reinterpret_cast<void*>(stream), is_settled);
    ops_.at(op)(*backend_, arguments);
  }

  // Packs a bf16 weight from host memory.
  std::unique_ptr<Weight> pack(py::handle capsule, std::vector<float> bias, int bits) {
    const DLTensor& tensor = tensor_in(capsule);
    const std::int64_t inputs = tensor.shape[1];
    const WeightSource source{.outputs = static_cast<int>(tensor.shape[0]),
                              .inputs = static_cast<int>(inputs),
                              .bias = std::move(bias),
                              .read =
                                  [&](int first, int count, Bf16* rows) {
                                    std::copy_n(data_of<Bf16>(tensor) + first * inputs, count * inputs, rows);
                                  },
                              .precision = bits == 4   ? Precision::kInt4
                                           : bits == 8 ? Precision::kInt8
                                                       : Precision::kBf16};
    const WithoutGil released;
    const std::scoped_lock lock(mutex_);
    return backend_->pack(source);
  }

  bool has_bf16_activations() const { return backend_->traits().activations == DType::kBf16; }
  bool has_bf16_queries() const { return backend_->traits().queries == DType::kBf16; }
  int head_stride(int queries, int kv, int width) const {
    return backend_->head_stride({queries, kv, width});
  }
  std::size_t attention_scratch_bytes(int queries, int kv, int width, int rows, int length) const {
    return backend_->attention_scratch_bytes({queries, kv, width, head_stride(queries, kv, width)},
                                             {rows, length});
  }

 private:
  std::unique_ptr<Backend> backend_;
  OpTable ops_ = interop_ops();
  std::mutex mutex_;
};

}  // namespace

void bind_ops(py::module_& module) {
  const py::class_<Weight> weight(module, "Weight");
  py::class_<Device>(module, "Device")
      .def(py::init<int, std::optional<int>>())
      .def("run", &Device::run)
      .def("pack", &Device::pack)
      .def("has_bf16_activations", &Device::has_bf16_activations)
      .def("has_bf16_queries", &Device::has_bf16_queries)
      .def("head_stride", &Device::head_stride)
      .def("attention_scratch_bytes", &Device::attention_scratch_bytes);
  for (const auto& [name, value] : {std::pair<const char*, int>{"STRIDE_UNIT", kStrideUnit},
                                    {"BLOCK_TOKENS", kBlockTokens},
                                    {"NEAR_KEYS", kNearKeys},
                                    {"MAX_NODES", kMaxNodes},
                                    {"MAX_VOCABULARY", 1 << kTokenBits},
                                    {"RUN_BYTES", sizeof(SequenceRows)},
                                    {"ROW_BYTES", sizeof(Row)},
                                    {"OUTCOME_BYTES", sizeof(Outcome)}}) {
    module.attr(name) = value;
  }
}

}  // namespace forerun::python
