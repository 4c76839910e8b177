#pragma once

#include <memory>

#include "text/reply/parser.h"

namespace forerun {

// Beside a response format, a model may announce a call in words. This holds back the content before
// `opener`, the format's first byte. Those words are content if a call follows. If the format's JSON follows,
// they are reasoning, so that the content matches the format.
std::unique_ptr<ReplyParser> hold_preamble(std::unique_ptr<ReplyParser> parser, char opener);

}  // namespace forerun
