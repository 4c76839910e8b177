#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "ops/operands.h"

namespace forerun {

// How a GPU runs the weights with Placement::kHost. The CPU multiplies few rows. For integer formats the GPU
// can compute the same bits, so it caches the most used experts, and streams the weights in for many rows.
class HostWeights {
 public:
  virtual ~HostWeights() = default;

  virtual std::string arithmetic() const = 0;  // the CPU's, as in BackendTraits
  virtual std::size_t packed_bytes(const WeightSource& source) const = 0;
  // The GPU memory that streaming takes. All weights share it.
  virtual std::size_t staging_bytes(const WeightSource& source) const = 0;
  virtual bool is_pinned() const = 0;  // all weights that can be streamed

  // Divides this much of the GPU's memory among the layers' experts.
  virtual void resize_cache(std::size_t bytes) = 0;
  // Call between rounds: replaces a few cached experts by ones that have been used more.
  virtual void refresh_cache() = 0;

  struct CacheCounts {
    std::uint64_t uses = 0;  // the times that an expert in host memory got rows, outside streaming
    std::uint64_t hits = 0;  // those at which the GPU had it cached
  };
  virtual CacheCounts cache_counts() const = 0;
};

}  // namespace forerun
