#pragma once

#include <string>

#include "checkpoint/tensors.h"
#include "io/fields.h"
#include "models/llama.h"

// What the configs of all trained drafters share.
namespace forerun {

// Refuses a newer format of Forerun's trainer, a drafter for a model of another width, and a reduced
// vocabulary without its table.
void check_drafter_config(const Fields& top, const Tensors& tensors, const DecoderConfig& target);

// Reads the config's switches that no tensor's shape checks, and reports those for which it took a default.
class Switches {
 public:
  bool flag(std::optional<bool> given, const char* key, bool otherwise);
  bool flag(const Fields& fields, const char* key, bool otherwise) {
    return flag(fields.flag(key), key, otherwise);
  }
  void took(const char* key, const std::string& value);
  void tell(const Fields& top, const Notify& notify) const;

 private:
  std::string taken_;
};

// The part of a config that describes its layers.
const Json& layer_config_of(const Json& config);

// Drafters' layers are Llama's or Qwen3's whatever their configs call them, and any of them may slide.
LlamaConfig read_drafter_shape(const Json& layer_config, const std::string& source, bool head_norms,
                               const Notify& notify);

// Also finds the tensor with "model." before its name, as some trainers write it.
bool has_tensor(const Tensors& tensors, const std::string& name);

// Reports an embedding or a head that the drafter lacks, and so borrows from the target.
void note_borrowed_tables(const Fields& top, const Tensors& tensors, const Notify& notify);

}  // namespace forerun
