#include "ops/codes.h"

#include <algorithm>
#include <utility>

namespace forerun {

CodeFormat CodeFormat::with(const CodeFormat& other) const {
  if (*this == other) return other;
  const bool same_table = table == other.table;
  return {same_table ? std::max(bits, other.bits) : 8, std::min(span, other.span),
          zero == other.zero ? zero : -1, same_table ? table : nullptr};
}

RowReader widened(CodeReader read, int inputs) {
  return [read = std::move(read), inputs](int first, int count, Bf16* rows) {
    const std::size_t size = std::size_t{1} * count * inputs;
    CodeBuffer buffer(size);
    read(first, count, buffer.rows());
    for (std::size_t i = 0; i < size; ++i) rows[i] = to_bf16(buffer.value(i));
  };
}

}  // namespace forerun
