#include "backend/cuda/stream.cuh"

#include <chrono>
#include <string>
#include <thread>
#include <utility>

#include "base/option_error.h"

namespace forerun::cuda {
namespace {

__global__ void empty_kernel() {}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const bool memory = status == cudaErrorMemoryAllocation;
  throw OptionError(std::string("CUDA failed ") + doing + ": " + cudaGetErrorString(status) +
                    (memory ? "; free the GPU, or use a smaller model, --max-model-len or --max-batch" : ""));
}

Memory allocate_device(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "to allocate GPU memory");
  return {data, [](void* start) { cudaFree(start); }};
}

Memory allocate_pinned(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "to allocate pinned memory");
  return {data, [](void* start) { cudaFreeHost(start); }};
}

Memory pin(void* data, std::size_t bytes) {
  if (cudaHostRegister(data, bytes, cudaHostRegisterDefault) == cudaSuccess)
    return {data, [](void* start) { cudaHostUnregister(start); }};
  cudaGetLastError();
  return {};
}

void Stream::make_current() const {
  thread_local bool has_context = false;  // the driver API needs a current context
  int current = 0;                        // PyTorch in the same process may have changed it
  check(cudaGetDevice(&current), "to start");
  if (current != device_ || !has_context) check(cudaSetDevice(device_), "to choose a GPU");
  has_context = true;
}

Stream::Stream(int device) : device_(device) {
  make_current();
  check(cudaStreamCreateWithFlags(&own_, cudaStreamNonBlocking), "to start");
  handle_ = own_;
  check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device),
        "to describe the GPU");
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, empty_kernel), "to load a kernel");
  is_hopper_ = attributes.ptxVersion >= 90;
  counters_ = allocate_device(kCounters * sizeof(unsigned));
  check(cudaMemsetAsync(counters(), 0, kCounters * sizeof(unsigned), own_), "to clear memory");
}

Stream::~Stream() { cudaStreamDestroy(own_); }

void Stream::wait_for(cudaEvent_t event) {
  current_wait_ = ++waits_;
  while (sleeps_in_waits_ && cudaEventQuery(event) == cudaErrorNotReady)
    std::this_thread::sleep_for(std::chrono::microseconds(300));
  const cudaError_t status = cudaEventSynchronize(event);
  is_abandoned_.wait(true);
  current_wait_ = 0;
  check(status, "while running the model");
}

void Stream::borrow(cudaStream_t handle, bool is_settled) {
  handle_ = handle;
  enter(is_settled ? Part::kLayers : Part::kBetween);
}

// Kernels share a multiprocessor only if they ask for the same shared memory carveout.
void Stream::prepare(const void* kernel) const {
  make_current();
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "to load a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             max_shared_bytes() - static_cast<int>(attributes.sharedSizeBytes)),
        "to prepare a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "to prepare a kernel");
  if (is_hopper_)  // clusters of up to 16 blocks
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "to prepare a kernel");
}

void Stream::stamp_with(void (*kernel)(Change)) {
  prepare(reinterpret_cast<const void*>(kernel));
  stamp_ = kernel;
}

void Stream::enter(Part part) {
  make_current();
  if (part != Part::kLayers) cleared_lora_buffer = -1;
  Change change{std::exchange(part_, part), part};
  if (stamp_ != nullptr && change.from != change.to)
    start(reinterpret_cast<const void*>(stamp_), {dim3(1), 1}, &change, true);
}

void Stream::enqueue(const void* kernel, const Launch& shape, void* args) {
  const bool early = shape.part != Part::kLayers || part_ == Part::kLayers;
  enter(shape.part);
  start(kernel, shape, args, early);
}

void Stream::start(const void* kernel, const Launch& shape, void* args, bool early) const {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = early ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = handle_,
                                  .attrs = attributes.data(),
                                  .numAttrs = !is_hopper_         ? 0U
                                              : shape.cluster > 1 ? 2U
                                                                  : 1U};
  check(cudaLaunchKernelExC(&config, kernel, &args), "to launch a kernel");
}

}  // namespace forerun::cuda
