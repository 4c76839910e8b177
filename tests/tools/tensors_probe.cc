// tensors_probe MODEL: for each line "NAME COUNT ROWS COLS" on standard input, prints a line of JSON with the
// tensor's "values" in bf16, and its "format", "codes", "steps" and "lows" if it is quantised. COUNT is the
// number of stacked matrices, or 0. Rows are read three at a time, so that reads cross heads and experts.
#include <iostream>
#include <nlohmann/json.hpp>

#include "checkpoint/tensors.h"

namespace forerun {
namespace {

nlohmann::json describe(Tensors& tensors, const std::string& name, int count, int rows, int cols) {
  const MatrixSource matrix = tensors.matrix(name, {rows, cols, count});
  const std::optional<CodedMatrix>& coded = matrix.codes;
  rows = matrix.rows;
  std::vector<Bf16> values(std::size_t{1} * rows * cols);
  std::vector<std::uint8_t> codes(values.size());
  std::vector<float> steps(values.size() / kLeastSpan);
  std::vector<float> lows(steps.size());
  std::vector<std::uint32_t> units(steps.size());
  std::vector<std::uint16_t> indices(values.size() / kLeastGridWidth);
  const CodeRows all{codes.data(), steps.data(), lows.data(), units.data(), indices.data()};
  for (int row = 0; row < rows; row += 3) {
    const int own = std::min(3, rows - row);
    matrix.values(row, own, &values[row * cols]);
    if (coded) coded->read(row, own, all.from(row * cols));
  }
  nlohmann::json reply;
  for (const Bf16 value : values) reply["values"].push_back(to_float(value));
  if (!coded) return reply;
  const auto [bits, span, zero, table, factor_bits, grid] = coded->format;
  reply.update({{"format", {bits, span, zero}}, {"codes", codes}, {"steps", steps}, {"lows", lows}});
  if (table != nullptr) reply["table"] = *table;
  return reply;
}

}  // namespace
}  // namespace forerun

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const auto tensors =
      forerun::open_stored_tensors(argv[1], forerun::Role::kTarget, [](const std::string&) {});
  std::string name;
  for (int count = 0, rows = 0, cols = 0; std::cin >> name >> count >> rows >> cols;)
    std::cout << forerun::describe(*tensors, name, count, rows, cols) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
