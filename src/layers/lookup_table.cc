#include "layers/lookup_table.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"

namespace forerun {
namespace {

TableRows table_layout(const MatrixSource& source) {
  TableRows rows;
  int unit = sizeof(Bf16);
  if (source.codes) {
    const CodeFormat& format = source.codes->format;
    rows = {nullptr, TableRows::Kind::kCodes, format.bits, format.span, format.zero, format.table != nullptr};
    if (rows.has_codebook) std::ranges::copy(*format.table, rows.codebook);
    rows.scale_bytes = ceil_div(source.cols, rows.span) * (format.zero < 0 ? 2 : 1) * unit;
  } else if (source.bytes && source.byte_format == Precision::kFp8) {
    rows = {nullptr, TableRows::Kind::kFp8, 8, kFp8Inputs};
    unit = sizeof(float);
    rows.scale_bytes = ceil_div(source.cols, rows.span) * unit;
  }
  rows.row_bytes = round_up(rows.scale_bytes + ceil_div(source.cols * rows.bits, 8), unit);
  return rows;
}

void pack_table_codes(const TableRows& layout, CodeRows row, int cols, std::uint8_t* out) {
  const int grid_bytes = layout.zero < 0 ? sizeof(CodeRows::Grid) : sizeof(Bf16);
  for (int col = 0; col < cols; col += layout.span) {
    const CodeRows::Grid grid = row.grid_at(col);
    std::memcpy(out + col / layout.span * grid_bytes, &grid, grid_bytes);
  }
  for (int col = 0; col < cols; ++col) {
    const auto stored = layout.has_codebook
                            ? std::ranges::find(layout.codebook, row.codes[col]) - layout.codebook
                            : row.codes[col];
    const auto shifted = stored << col * layout.bits % 8;
    std::uint8_t* bytes = out + layout.scale_bytes + col * layout.bits / 8;
    bytes[0] |= shifted & 255;
    bytes[1] |= shifted >> 8;
  }
}

// The result ends in a spare byte, since codes are written and read two bytes at a time.
std::vector<std::uint8_t> pack_table_rows(const TableRows& layout, const MatrixSource& source, int first,
                                          int count) {
  std::vector<std::uint8_t> packed(count * layout.row_bytes + 1);
  if (layout.kind == TableRows::Kind::kBf16) {
    source.values(first, count, reinterpret_cast<Bf16*>(packed.data()));
    return packed;
  }
  CodeBuffer buffer(source.cols);
  for (int i = 0; i < count; ++i) {
    std::uint8_t* out = &packed[i * layout.row_bytes];
    if (layout.kind == TableRows::Kind::kFp8) {
      source.bytes(first + i, 1, out + layout.scale_bytes, reinterpret_cast<float*>(out));
    } else {
      FORERUN_CHECK(source.codes);
      source.codes->read(first + i, 1, buffer.rows());
      pack_table_codes(layout, buffer.rows(), source.cols, out);
    }
  }
  return packed;
}

}  // namespace

LookupTable::LookupTable(Backend& backend, const MatrixSource& source)
    : Weight({.outputs = source.rows, .inputs = source.cols}), rows_(table_layout(source)) {
  bytes = std::size_t{1} * source.rows * rows_.row_bytes + 1;
  if (bytes > backend.free_memory())
    fail(
        "not enough memory: an n-gram table takes {}, and {} is free on the device \"{}\"; free some or "
        "use a smaller model",
        format_bytes(static_cast<double>(bytes)), format_bytes(static_cast<double>(backend.free_memory())),
        backend.traits().name);
  memory_ = backend.allocate(bytes);
  auto* data = static_cast<std::uint8_t*>(memory_.get());
  rows_.data = data;
  const std::int64_t at_once = ceil_div(1 << 24, rows_.row_bytes);
  for (std::int64_t first = 0; first < source.rows; first += at_once) {
    const std::vector<std::uint8_t> packed = pack_table_rows(
        rows_, source, static_cast<int>(first), static_cast<int>(std::min(at_once, source.rows - first)));
    backend.upload(data + first * rows_.row_bytes, packed.data(), packed.size());
  }
}

}  // namespace forerun
