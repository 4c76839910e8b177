#pragma once

#include "model/tensors.h"

namespace forerun {

// A GGUF file's tensors, with the names and layouts of the same model in Hugging Face format.
std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify);

}  // namespace forerun
