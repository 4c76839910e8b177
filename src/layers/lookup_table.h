#pragma once

#include "backend/backend.h"
#include "checkpoint/matrix_source.h"
#include "ops/table_rows.h"

namespace forerun {

// A table with too many and too short rows for a back end's packed formats, such as Qwen4's n-gram
// embeddings. It keeps its checkpoint's format.
class LookupTable final : public Weight {
 public:
  LookupTable(Backend& backend, const MatrixSource& source);

  const TableRows& rows() const { return rows_; }

 private:
  TableRows rows_;
  Memory memory_;
};

}  // namespace forerun
