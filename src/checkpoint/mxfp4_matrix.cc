#include "base/fail.h"
#include "checkpoint/mxfp4.h"
#include "checkpoint/stored_files.h"

namespace forerun {

bool is_mxfp4(const StoredFiles& files, const std::string& name) {
  return files.has(name) && files.find(name)->dtype != "F8_E4M3" && files.has(module_of(name) + "scale");
}

MatrixSource open_mxfp4_matrix(StoredFiles& files, const std::string& name, int rows, int cols) {
  if (cols % kMxfp4.span != 0)
    fail("{}: {}{} is in MXFP4, but config.json gives it {} inputs; fetch both again", files.folder,
         files.prefix, name, cols);
  const StoredTensor& pairs = files.take(name, {rows, cols / 2}, {"I8", "U8"});
  const StoredTensor& exponents =
      files.take(module_of(name) + "scale", {rows, cols / kMxfp4.span}, {"F8_E8M0", "U8"});
  const CodeReader read = [&checkpoint = files.checkpoint, &pairs, &exponents, cols](int first, int count,
                                                                                     CodeRows out) {
    decode_mxfp4(checkpoint.rows(pairs, first, count, cols / 2).data(),
                 checkpoint.rows(exponents, first, count, cols / kMxfp4.span).data(), count * cols, out);
  };
  return {.rows = rows, .cols = cols, .values = widened(read, cols), .codes = {{kMxfp4, read}}};
}

}  // namespace forerun
