#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/cpu/kernels.h"
#include "base/host_memory.h"
#include "base/thread_pool.h"
#include "ops/operands.h"

namespace forerun::cpu {

class LoraPanels;

// A linear layer, packed in the order in which the matmul streams it. kernels.h describes the layout.
class Panels : public Weight {
 public:
  Panels(const WeightSource& source, const Kernels& kernels, ThreadPool& pool);
  ~Panels() override;

  static std::size_t bytes_for(const WeightSource& source);  // bf16 may take less, in 12 bits

  const LoraPanels* lora() const { return lora_.get(); }  // null without a LoRA

  // A unit is one thread's work item: a panel, or a gate's panel with the panel that it gates.
  int units() const { return ceil_div(cols, panel_cols_); }
  int input_groups() const { return ceil_div(inputs, kGroupInputs); }
  MatmulTask task(int group, Matrix in, Matrix out, Write write) const;

  // The outputs of a panel, counted through all groups. A gate's panel precedes the panel that it gates.
  struct Outputs {
    int first;
    int count;
  };
  int panels() const { return groups * units() * (gated ? 2 : 1); }
  Outputs outputs_of(int panel) const;

  // A group has this many consecutive words in each plane.
  int planes() const { return panel_cols_ / lanes_; }
  std::int64_t group_pairs() const { return plane_pairs_ / groups; }
  Pair* words_of(int group, int plane) const { return column(panels() / groups * group, plane * lanes_); }

  // Unpacks one output's weights, which is how a tied LM head also serves as the embedding.
  void read_row(int output, float* out) const;

 private:
  int part_of(int panel) const { return gated ? panel % 2 : 0; }
  void allocate(int pairs, int up_pairs);
  void write_all(const WeightSource& source, ThreadPool& pool);
  bool write_all_in_twelve_bits(const WeightSource& source, ThreadPool& pool);
  void read_base_row(int output, float* out) const;
  // The first pair of an output; the others follow `lanes_` apart.
  Pair* column(int panel, int col) const;
  void write_pairs(const Bf16* values, Pair* target) const;
  void write_groups(auto group_at, Pair* target) const;
  void write_codes(const CodeReader& read, int first, int count, int panel) const;
  void write_bytes(const ByteReader& read, int first, int count, int panel) const;

  int lanes_;
  int panel_cols_;
  // By part: of the gates' panels, and of the panels that they gate. Without a gate, the second is zero.
  std::array<CodeWords, 2> codes_;
  std::array<int, 2> pairs_{};
  std::int64_t plane_pairs_ = 0;
  Memory planes_;
  std::vector<int> first_exceptions_;  // empty unless the weights are in 12 bits
  std::vector<Exception> exceptions_;
  std::vector<float> bias_;
  std::unique_ptr<LoraPanels> lora_;
};

}  // namespace forerun::cpu
