#pragma once

#include <string>

#include "forerun/request.h"
#include "io/fields.h"

namespace forerun::server {

// A response echoes its request's settings, with every field that Open Responses requires. Both functions
// return JSON members as text, each after a comma, since tools and instructions are large as JSON trees.
std::string echoed_settings(const Fields& body);
std::string echoed_sampling(const SamplingParams& sampling);

}  // namespace forerun::server
