#pragma once

#include <functional>

namespace forerun {

// Calls visit(its first row, where that is stored, its rows) for each run of the rows from `first` to `end`
// that are neighbours in the file too. Without `stored_row`, all are in their places.
template <class Visit>
void for_each_run(int first, int end, const std::function<int(int)>& stored_row, Visit visit) {
  for (int row = first, run = 0; row < end; row += run) {
    const int start = stored_row ? stored_row(row) : row;
    for (run = stored_row ? 1 : end - row; row + run < end && stored_row(row + run) == start + run;) ++run;
    visit(row, start, run);
  }
}

}  // namespace forerun
