#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/matrix_source.h"
#include "io/gguf/file.h"

// Checks and reads the tensors of a GGUF file as they are stored. `name` is a tensor's name in the file.
namespace forerun {

[[noreturn]] void refuse_missing_tensor(const gguf::File& file, const std::string& name);
[[noreturn]] void refuse_unused_tensor(const gguf::File& file, const std::string& name);
// Throws unless the file has the tensor, with that shape.
const gguf::Tensor& require_tensor(const gguf::File& file, const std::string& name,
                                   const std::vector<std::int64_t>& shape);
// Throws unless the two readers below support the tensor's type.
void require_weights(const gguf::File& file, const std::string& name, const gguf::Tensor& tensor);

std::vector<float> read_gguf_floats(const gguf::File& file, const gguf::Tensor& tensor);
// Keeps quantised blocks as codes. The file and the tensor must outlive the result.
MatrixSource read_gguf_matrix(const gguf::File& file, const gguf::Tensor& tensor);
// The notice for a matrix in F16 or F32, which read_gguf_matrix() rounds. Other types get none.
void note_rounding(const gguf::Tensor& tensor, const Notify& notify);

}  // namespace forerun
