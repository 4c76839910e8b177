#pragma once

#include "checkpoint/tensors.h"

namespace forerun {

// A GGUF file's tensors, with the names and layouts of the same model in Hugging Face format. `prefix` is
// empty or a layer's, and works as for open_stored_tensors().
std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify,
                                           const std::string& prefix);

}  // namespace forerun
