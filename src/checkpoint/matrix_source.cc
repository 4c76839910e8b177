#include "checkpoint/matrix_source.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "base/fail.h"
#include "checkpoint/finite.h"

namespace forerun {
namespace {

// Makes the readers of `result` take their rows from other matrices. for_each(first, count, visit) must call
// visit(matrix, first row in it, number of rows, offset in the output) for each run of consecutive rows.
void read_through(MatrixSource& result, const auto& for_each) {
  const std::int64_t cols = result.cols;
  result.values = [=](int first, int count, Bf16* out) {
    for_each(first, count, [&](const MatrixSource& from, int start, int rows, int done) {
      from.values(start, rows, out + done * cols);
    });
  };
  if (result.bytes) {
    const std::int64_t row_scales = scales_in_row(result.byte_format, result.cols);
    result.bytes = [=](int first, int count, std::uint8_t* out, float* scales) {
      for_each(first, count, [&](const MatrixSource& from, int start, int rows, int done) {
        from.bytes(start, rows, out + done * cols, scales + done * row_scales);
      });
    };
  }
  if (result.codes) {
    result.codes->read = [=](int first, int count, CodeRows out) {
      for_each(first, count, [&](const MatrixSource& from, int start, int rows, int done) {
        if (from.codes) from.codes->read(start, rows, out.from(done * cols));
      });
    };
    result.codes->format_of_rows = [=](int first, int count) {
      CodeFormat format;
      for_each(first, count, [&](const MatrixSource& from, int start, int rows, int done) {
        if (!from.codes) return;
        const CodeFormat own = from.codes->format_of(start, rows);
        format = done == 0 ? own : format.with(own);
      });
      return format;
    };
  }
}

// Calls read(buffer) for `count` whole rows, and copies `cols` of each to `out`.
template <class T, class Read>
void read_cols(Slice cols, int count, T* out, Read read) {
  std::vector<T> rows(std::size_t{1} * count * cols.whole);
  read(rows.data());
  for (std::size_t row = 0; std::cmp_less(row, count); ++row)
    std::copy_n(&rows[row * cols.whole + cols.first], cols.count, out + row * cols.count);
}

ByteReader slice_byte_cols(ByteReader read, Precision format, Slice cols) {
  const Slice scales{format == Precision::kFp8 ? cols.first / kFp8Inputs : 0,
                     scales_in_row(format, cols.count), scales_in_row(format, cols.whole)};
  return [=, read = std::move(read)](int first, int count, std::uint8_t* out, float* out_scales) {
    read_cols(scales, count, out_scales, [&](float* all_scales) {
      read_cols(cols, count, out, [&](std::uint8_t* all) { read(first, count, all, all_scales); });
    });
  };
}

CodeReader slice_code_cols(CodeReader read, Slice cols) {
  return [=, read = std::move(read)](int first, int count, CodeRows out) {
    CodeBuffer whole(std::size_t{1} * count * cols.whole);
    read(first, count, whole.rows());
    for (int i = 0; i < count; ++i, out = out.from(cols.count)) {
      const CodeRows own = whole.rows().from(std::int64_t{i} * cols.whole + cols.first);
      std::copy_n(own.codes, cols.count, out.codes);
      std::copy_n(own.steps, cols.count / kLeastSpan, out.steps);
      std::copy_n(own.lows, cols.count / kLeastSpan, out.lows);
      std::copy_n(own.units, cols.count / kLeastSpan, out.units);
      std::copy_n(own.indices, cols.count / kLeastGridWidth, out.indices);
    }
  };
}

void refuse_unless_finite(bool is_finite, const std::string& name) {
  if (!is_finite)
    fail("{} holds values that are not finite; the weights are damaged, so fetch or convert them again",
         name);
}

// Reads `count` rows from `first` on, of the transposes of a stack of [rows][cols] matrices. `read` reads
// stored rows, and after_row() gets the stored column that each row came from.
template <class T>
void read_transposed(int rows, int cols, int first, int count, T* out, const auto& read,
                     const auto& after_row) {
  std::vector<T> stored(std::size_t{1} * rows * cols);
  for (int row = first; row < first + count; ++row) {
    if (row == first || row % cols == 0) read(row / cols * rows, rows, stored.data());
    for (int i = 0; i < rows; ++i) *out++ = stored[i * cols + row % cols];
    after_row(row % cols);
  }
}

}  // namespace

MatrixSource matrix_from_floats(std::vector<float> values, int cols) {
  const auto shared = std::make_shared<const std::vector<float>>(std::move(values));
  return {static_cast<int>(shared->size() / cols), cols,
          [shared, width = std::size_t{1} * cols](int first, int count, Bf16* out) {
            std::ranges::transform(std::span(*shared).subspan(first * width, count * width), out, to_bf16);
          }};
}

MatrixSource select_rows(MatrixSource source, int count, RowOrder stored_row) {
  FORERUN_CHECK(source.lora.size() <= 1);
  std::vector<LoraTerm> lora = std::exchange(source.lora, {});
  for (LoraTerm& term : lora) term = term.with_outputs(count, stored_row);
  const auto stored = std::make_shared<const MatrixSource>(source);
  read_through(source, [stored, stored_row = std::move(stored_row)](int first, int rows, const auto& visit) {
    for (int done = 0, run = 0; done < rows; done += run) {
      const int start = stored_row(first + done);
      for (run = 1; done + run < rows && stored_row(first + done + run) == start + run;) ++run;
      visit(*stored, start, run, done);
    }
  });
  source.rows = count;
  source.lora = std::move(lora);
  return source;
}

MatrixSource slice_rows(MatrixSource source, Slice rows) {
  if (rows.count == source.rows) return source;
  return select_rows(std::move(source), rows.count, [rows](int row) { return rows.first + row; });
}

MatrixSource slice_cols(MatrixSource source, Slice cols, const Notify& notify) {
  if (cols.is_whole()) return source;
  source.cols = cols.count;
  source.values = [cols, read = std::move(source.values)](int first, int count, Bf16* out) {
    read_cols(cols, count, out, [&](Bf16* all) { read(first, count, all); });
  };
  const int end = cols.first + cols.count;
  if (source.byte_format == Precision::kFp8 &&
      (cols.first % kFp8Inputs != 0 || (end != cols.whole && end % kFp8Inputs != 0))) {
    notify("FP8 weights that the layout cuts within their blocks are widened to bf16");
    source = widened(std::move(source));
  }
  if (source.codes && (cols.first % kLeastSpan != 0 || cols.count % kLeastSpan != 0)) {
    notify("rounded weights that the layout cuts within their groups are widened to bf16");
    source.codes.reset();
  }
  if (source.bytes) source.bytes = slice_byte_cols(std::move(source.bytes), source.byte_format, cols);
  if (source.codes) {
    source.codes->format.span = std::gcd(source.codes->format.span, cols.first);
    if (cols.first % kSuperBlock != 0 || cols.count % kSuperBlock != 0) source.codes->drop_super_blocks();
    source.codes->read = slice_code_cols(std::move(source.codes->read), cols);
  }
  for (LoraTerm& term : source.lora) term = term.with_inputs(cols.first, cols.count);
  return source;
}

MatrixSource concat_rows(std::vector<MatrixSource> parts) {
  if (parts.size() == 1) return std::move(parts[0]);
  MatrixSource all{.cols = parts[0].cols, .bytes = parts[0].bytes, .codes = parts[0].codes};
  for (MatrixSource& part : parts) {
    all.byte_format = std::max(all.byte_format, part.byte_format);
    if (part.byte_format != parts[0].byte_format) all.bytes = nullptr;
    all.has_widened_codes |= part.codes.has_value() != parts[0].codes.has_value();
    if (all.codes && part.codes) all.codes->format = all.codes->format.with(part.codes->format);
    for (LoraTerm& term : std::exchange(part.lora, {})) {
      term.first_output += all.rows;
      all.lora.push_back(std::move(term));
    }
    all.rows += part.rows;
  }
  if (all.has_widened_codes) all.codes.reset();
  const auto stored = std::make_shared<const std::vector<MatrixSource>>(std::move(parts));
  read_through(all, [stored](int first, int count, const auto& visit) {
    for (const MatrixSource& part : *stored) {
      const int start = std::max(first, 0);
      if (const int end = std::min(first + count, part.rows); start < end)
        visit(part, start, end - start, start - first);
      first -= part.rows;
    }
  });
  return all;
}

MatrixSource transpose_each(MatrixSource source, int rows) {
  const int cols = source.cols;
  MatrixSource result{source.rows / rows * cols, rows,
                      [=, read = std::move(source.values)](int first, int count, Bf16* out) {
                        read_transposed(rows, cols, first, count, out, read, [](int /*col*/) {});
                      }};
  if (!source.bytes || source.byte_format != Precision::kFp8) return result;
  result.byte_format = Precision::kFp8;
  result.bytes = [=, read = std::move(source.bytes)](int first, int count, std::uint8_t* out, float* scales) {
    const int across = ceil_div(cols, kFp8Inputs);
    std::vector<float> stored_scales(std::size_t{1} * rows * across);
    read_transposed(
        rows, cols, first, count, out,
        [&](int start, int size, std::uint8_t* stored) { read(start, size, stored, stored_scales.data()); },
        [&](int col) {
          for (int i = 0; i < rows; i += kFp8Inputs) *scales++ = stored_scales[i * across + col / kFp8Inputs];
        });
  };
  return result;
}

MatrixSource pad_rows(MatrixSource source, int rows) {
  source = widened(std::move(source));
  source.values = [stored = source.rows, cols = source.cols, read = source.values](int first, int count,
                                                                                   Bf16* out) {
    std::fill_n(out, std::size_t{1} * count * cols, Bf16{});
    if (first < stored) read(first, std::min(count, stored - first), out);
  };
  source.rows = rows;
  return source;
}

MatrixSource pad_cols(MatrixSource source, const std::vector<int>& widths) {
  int padded = 0;
  for (const int width : widths) padded = round_up(padded, kStrideUnit) + width;
  if (padded <= source.cols) return source;
  source.values = [=, stored = source.cols, read = source.values](int first, int count, Bf16* out) {
    std::vector<Bf16> values(std::size_t{1} * count * stored);
    read(first, count, values.data());
    std::fill_n(out, std::size_t{1} * count * padded, Bf16{});
    const Bf16* from = values.data();
    for (int row = 0; row < count; ++row) {
      for (int start = 0; const int width : widths) {
        std::copy_n(from, width, out + std::int64_t{row} * padded + start);
        from += width;
        start += round_up(width, kStrideUnit);
      }
    }
  };
  source.cols = padded;
  source.bytes = nullptr;
  source.codes.reset();
  return source;
}

MatrixSource widened(MatrixSource source) {
  return {.rows = source.rows,
          .cols = source.cols,
          .values = std::move(source.values),
          .lora = std::move(source.lora)};
}

MatrixSource require_finite(MatrixSource source, const std::string& name) {
  const std::size_t cols = source.cols;
  source.values = [=, read = std::move(source.values)](int first, int count, Bf16* out) {
    read(first, count, out);
    refuse_unless_finite(are_finite(std::span(out, count * cols)), name);
  };
  if (source.bytes) {
    source.bytes = [=, format = source.byte_format, read = std::move(source.bytes)](
                       int first, int count, std::uint8_t* out, float* scales) {
      read(first, count, out, scales);
      const std::size_t row_scales = scales_in_row(format, static_cast<int>(cols));
      refuse_unless_finite(are_finite(std::span(scales, count * row_scales)), name);
      if (format == Precision::kFp8)
        refuse_unless_finite(are_finite("F8_E4M3", std::as_bytes(std::span(out, count * cols))), name);
    };
  }
  if (source.codes) {
    source.codes->read = [=, read = std::move(source.codes->read)](int first, int count, CodeRows out) {
      read(first, count, out);
      const std::size_t spans = count * cols / kLeastSpan;
      refuse_unless_finite(are_finite(std::span(out.steps, spans)) && are_finite(std::span(out.lows, spans)),
                           name);
    };
  }
  for (const LoraTerm& term : source.lora)
    refuse_unless_finite(are_finite(term.a) && are_finite(term.b) && are_finite(term.gains),
                         "the adapter of " + name);
  return source;
}

std::vector<float> require_finite(std::vector<float> values, const std::string& name) {
  refuse_unless_finite(are_finite(values), name);
  return values;
}

}  // namespace forerun
