#pragma once

#include <string>
#include <string_view>

// Logging to standard error. A failed write is ignored.
namespace forerun::cli {

// Call this at start-up. Writing to a closed pipe, a closed descriptor or a file at its size limit then
// returns an error, and raises no signal.
void guard_standard_streams();

// Writes the program's own text, without escaping.
void write_log(std::string_view text);

// One line after "forerun: " or "forerun: note: ", with its control characters escaped.
void print_line(std::string_view message);
void print_notice(const std::string& message);

// Never blocks, so a server's clients do not wait for a log that nobody reads. While the log is full, notices
// are only counted.
void print_notice_without_waiting(const std::string& message);

}  // namespace forerun::cli
