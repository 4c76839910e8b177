// twelve_bits_probe MODEL DEVICE: for each line "NAME ROWS COLS" on standard input, packs that matrix, in 12
// bits if the device has them. It prints the share of memory that this takes, and the number of weights that
// an embedding or a matmul then gets wrong.
#include <iostream>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "checkpoint/tensors.h"
#include "support/buffers.h"

namespace forerun {
namespace {

void check_matrix(Backend& backend, const MatrixSource& matrix) {
  const WeightSource source{.outputs = matrix.rows, .inputs = matrix.cols, .read = matrix.values};
  const std::unique_ptr<Weight> weight = backend.pack(source);
  std::vector<Row> tokens(matrix.rows);
  for (int token = 0; token < matrix.rows; ++token) tokens[token].token = token;
  Rows identity(matrix.cols, Floats(matrix.cols));
  for (int i = 0; i < matrix.cols; ++i) identity[i][i] = 1;
  Arena arena(backend);
  const Matrix embedded = arena.matrix(DType::kF32, matrix.rows, matrix.cols);
  const Matrix product = arena.matrix(DType::kF32, matrix.cols, matrix.rows);
  backend.enqueue(EmbedOp{*weight, arena.copy_of(tokens), embedded});
  backend.enqueue(
      MatmulOp{upload_rows(backend, arena, backend.traits().activations, identity), *weight, product});
  const Rows by_output = download_rows(backend, embedded);
  const Rows by_input = download_rows(backend, product);
  std::vector<Bf16> stored(matrix.cols);
  int wrong = 0;
  for (int row = 0; row < matrix.rows; ++row) {
    matrix.values(row, 1, stored.data());
    for (int col = 0; col < matrix.cols; ++col) {
      const float value = to_float(stored[col]);
      if (bits_of(by_output[row][col]) != bits_of(value) || by_input[col][row] != value) ++wrong;
    }
  }
  std::cout << static_cast<double>(weight->bytes) / static_cast<double>(source.bytes()) << ' ' << wrong
            << '\n';
}

}  // namespace
}  // namespace forerun

int main(int argc, char** argv) try {
  using namespace forerun;
  if (argc != 3) return 2;
  const auto tensors = open_stored_tensors(argv[1], Role::kTarget, [](const std::string&) {});
  const auto backend =
      std::string(argv[2]) == "cuda" ? make_cuda_backend(2, 0, TwelveBits::kAlways) : make_cpu_backend(2);
  std::string name;
  for (int rows = 0, cols = 0; std::cin >> name >> rows >> cols;)
    check_matrix(*backend, tensors->matrix(name, {rows, cols}));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
