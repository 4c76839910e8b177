#pragma once

#include <atomic>
#include <thread>

#include "backend/cpu/matmul_runner.h"
#include "backend/cuda/host/host_weight.cuh"
#include "backend/host_weights.h"

namespace forerun::cuda {

struct Mailbox;

// Runs matmuls on the CPU for the GPU's stream. One kernel writes the rows to pinned memory and raises a
// flag, a thread here multiplies them, and another kernel waits for the results. No CUDA call is involved, so
// a graph can hold such matmuls.
class CpuWorker {
 public:
  static constexpr int kMaxGroups = 4096;

  CpuWorker(Stream& stream, const cpu::Kernels& kernels, ThreadPool& pool);
  ~CpuWorker();
  CpuWorker(const CpuWorker&) = delete;
  CpuWorker& operator=(const CpuWorker&) = delete;

  static int max_rows(const Weight& weight);  // of one job

  // A job is a post() and then a collect(). Both leave out the groups that the GPU has cached.
  void post(const HostWeight& weight, const CodedProduct& product);
  void collect(const CodedProduct& product);
  // The thread sleeps unless jobs are due. Call this when they are launched, which for a graph is each
  // replay.
  void expect(int jobs);

  HostWeights::CacheCounts counts() const { return {uses_, hits_}; }

 private:
  Mailbox& mailbox() const { return *static_cast<Mailbox*>(mailbox_.get()); }
  void serve();
  void run_job();

  Stream& stream_;
  DType activations_;  // the CPU's
  cpu::MatmulRunner runner_;
  Memory mailbox_;
  Memory counters_;  // on the device
  std::atomic<std::uint32_t> expected_ = 0;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<std::uint64_t> uses_ = 0;
  std::atomic<std::uint64_t> hits_ = 0;
  std::thread thread_;
};

}  // namespace forerun::cuda
