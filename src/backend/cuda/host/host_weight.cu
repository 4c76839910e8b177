#include "backend/cuda/host/host_weight.cuh"

#include "backend/quantize.h"

namespace forerun::cuda {
namespace {

struct TableEntry {
  GroupWords* place;
  GroupWords value;
};

__global__ void set_entry_kernel(TableEntry entry) {
  wait_for_earlier_kernels();
  *entry.place = entry.value;
}

}  // namespace

HostWeight::HostWeight(const WeightSource& source, bool runs_on_device, const cpu::Kernels& kernels,
                       ThreadPool& pool, Stream& stream)
    : Weight(source),
      cache(source.groups),
      stream_(stream),
      panels_(std::make_unique<cpu::Panels>(as_codes(source), kernels, pool)),
      planes_(panels_->planes()) {
  bytes = panels_->bytes;
  if (!runs_on_device) return;
  describe(source, kernels);
  if (placement == Placement::kHost) {
    pinning_ = pin(panels_->words_of(0, 0), groups * group_bytes());
    return;
  }
  resize_cache(groups);
  stream_.finish();
  panels_.reset();
}

HostWeight::~HostWeight() {
  if (before_destruction) before_destruction();
}

template <class T>
const T* HostWeight::keep_on_device(const T* values, std::size_t count) {
  if (values == nullptr) return nullptr;
  return static_cast<const T*>(
      constants_.emplace_back(copy_to_device(std::vector(values, values + count))).get());
}

void HostWeight::describe(const WeightSource& source, const cpu::Kernels& kernels) {
  stream_.make_current();
  const cpu::MatmulTask task = panels_->task(0, {}, {}, Write::kStore);
  view_ = {.table = keep_on_device(std::vector<GroupWords>(groups).data(), groups),
           .groups = groups,
           .group_pairs = panels_->group_pairs(),
           .lanes = kernels.lanes,
           .panel_cols = kernels.panel_cols,
           .bounds_pairs = kernels.bounds_pairs,
           .codes = {task.codes, task.up.codes},
           .pairs = {task.pairs, task.up.pairs},
           .bias = keep_on_device(source.bias.empty() ? nullptr : source.bias.data(), source.bias.size()),
           .is_gated = gated,
           .gate = gate};
  for (int part = 0; part < (gated ? 2 : 1); ++part) {
    cpu::CodeWords& layout = view_.codes[part];
    layout.table = keep_on_device(layout.table, sizeof(CodeTable));
    layout.grid.rows = keep_on_device(layout.grid.rows, 256 << layout.grid.high_bits);
  }
  check(cudaStreamSynchronize(nullptr), "to upload weights");
}

void HostWeight::copy_groups(int first, int count, GroupWords to, cudaStream_t copies) const {
  for (int plane = 0; plane < planes_; ++plane) {
    check(cudaMemcpyAsync(const_cast<cpu::Pair*>(to.words) + plane * to.plane_pairs,
                          panels_->words_of(first, plane), sizeof(cpu::Pair) * count * view_.group_pairs,
                          cudaMemcpyHostToDevice, copies),
          "to copy weights to the GPU");
  }
}

GroupWords HostWeight::stage(int first, int end, void* staging, cudaStream_t copies) const {
  const GroupWords all{static_cast<cpu::Pair*>(staging), (end - first) * view_.group_pairs};
  for (int start = first, stop = first; start < end; start = ++stop) {
    while (stop < end && cache.slot_of(stop) < 0) ++stop;
    if (stop > start)
      copy_groups(start, stop - start, {all.words + (start - first) * view_.group_pairs, all.plane_pairs},
                  copies);
  }
  return all;
}

GroupWords HostWeight::cached_words(int group) const {
  if (cache.slot_of(group) < 0) return {};
  return {static_cast<cpu::Pair*>(cached_.get()) + cache.slot_of(group) * view_.group_pairs,
          slots_ * view_.group_pairs};
}

// Copies the group in if it now has a slot. Both steps are in the order of the ops.
void HostWeight::update_table(int group) {
  stream_.enter(Part::kBetween);
  const GroupWords words = cached_words(group);
  if (words.words != nullptr) copy_groups(group, 1, words, stream_.handle());
  stream_.launch<set_entry_kernel>({dim3(1), 1, Part::kBetween},
                                   TableEntry{const_cast<GroupWords*>(view_.table) + group, words});
}

void HostWeight::resize_cache(int slots) {
  if (slots == slots_) return;
  stream_.finish();
  cached_.reset();
  cached_ = allocate_device(slots * group_bytes());
  cache.resize(slots_ = slots);
  for (int group = 0; group < groups; ++group) update_table(group);
}

bool HostWeight::swap_cached_group() {
  const std::optional<ExpertCache::Swap> swap = cache.swap();
  if (!swap) return false;
  update_table(swap->evicted);
  update_table(swap->admitted);
  return true;
}

}  // namespace forerun::cuda
