#pragma once

#include <string>
#include <string_view>

// Standard error. A write to it that fails is dropped, and fails nothing else.
namespace forerun::cli {

// Call it first. A write to a closed pipe, a closed descriptor or a file at its size limit then just fails.
void guard_standard_streams();

// For the program's own text, which is written as it is.
void write_log(std::string_view text);

// One line after "forerun: " or "forerun: note: ", with its control characters escaped.
void print_line(std::string_view message);
void print_notice(const std::string& message);

// For a server, whose clients must not wait for a log that nobody reads. While the log is full, notices are
// only counted.
void print_notice_without_waiting(const std::string& message);

}  // namespace forerun::cli
