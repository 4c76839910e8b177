#include "server/serve.h"

#include <algorithm>

#include "base/fail.h"
#include "base/host_memory.h"
#include "load/options.h"
#include "load/sizing.h"
#include "server/routes.h"

namespace forerun::server {
namespace {

HttpLimits limits_of(const ServeOptions& options) {
  const auto body = static_cast<std::size_t>(options.max_body_bytes);
  // Preparing a request takes up to 8 times its body, and a BodyShare may take half of the budget.
  const std::size_t all = options.max_queue_mib ? static_cast<std::size_t>(*options.max_queue_mib) << 20
                                                : std::max(total_host_memory() / 8, 2 * body);
  if (all < 2 * body)
    fail("--max-queue-mib is {}, but must hold twice the {} of --max-body-bytes; raise it, or lower that",
         all >> 20, body);
  return {body, options.idle_seconds, std::make_shared<BodyBudget>(all)};
}

}  // namespace

void serve(const ServeOptions& options) {
  if (Engine::follow(options.engine)) return;
  check_options(options.engine);
  check_range("--port", options.port, 0, 65535);
  check_range("--max-queue", options.max_queue, 0, 1 << 24);
  check_range("--max-body-bytes", options.max_body_bytes, 1, 1 << 30);
  check_range("--max-queue-mib", options.max_queue_mib, 1, 1 << 24);
  if (!(options.idle_seconds > 0)) fail("--idle-timeout is {}, but must be above 0", options.idle_seconds);
  if (std::ranges::count(options.api_keys, "") > 0)
    fail("an API key is empty; give one, or leave the flag out");

  // Listen before the model loads, so that a port in use is reported at once.
  HttpServer server(options.host, options.port, limits_of(options));
  EngineLoop loop(options.engine);
  const Engine& engine = loop.engine();
  const ServedModel served{
      .engine = engine,
      .names = options.model_names.empty() ? std::vector{options.engine.model} : options.model_names,
      .checks_names = !options.model_names.empty(),
      .defaults = options.choose_defaults(engine.info().default_sampling),
      .notify = each_once(options.engine.on_notice)};
  RequestHandler handler(server, loop, served, options.max_queue,
                         !options.engine.allowed_media_domains.empty());
  Routes routes(handler, served, options, server.is_on_loopback());
  server.run(
      routes, [&] { options.on_ready(server.url(), engine.info()); },
      [&] { options.engine.on_notice("finishing the open requests; a second signal stops at once"); });
}

}  // namespace forerun::server
