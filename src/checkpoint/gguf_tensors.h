#pragma once

#include "checkpoint/tensors.h"

namespace forerun {

// A GGUF file's tensors, with the names and layouts of the same model in Hugging Face format. Only
// those under `prefix`, which is empty or a layer's, are seen, without it.
std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify,
                                           const std::string& prefix);

}  // namespace forerun
