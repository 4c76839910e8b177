#pragma once

#include <memory>

#include "text/reply/parser.h"

namespace forerun {

// With both tools and a response format, a model may write a preamble before a call. This wrapper holds back
// the content before `opener`, the format's first byte. The preamble is content if a call follows. If the
// format's JSON follows, it becomes reasoning, so that the content matches the format.
std::unique_ptr<ReplyParser> hold_preamble(std::unique_ptr<ReplyParser> parser, char opener);

}  // namespace forerun
