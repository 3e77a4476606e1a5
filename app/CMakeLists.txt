# The tine program. It sees the library through tine.h and src/base alone.
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.66)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(EVENT REQUIRED IMPORTED_TARGET libevent>=2.1.8)

add_executable(tine
  cli/answer.c cli/bench.c cli/cache_commands.c cli/chat.c cli/console.c cli/inspect.c cli/main.c
  cli/images.c
  cli/model.c cli/options.c cli/report.c cli/run.c cli/serve.c cli/serve_load.c cli/timing.c
  cli/tokenize.c cli/tune.c
  cli/bench_inputs.c cli/bench_plan.c cli/lines.c cli/retrieve.c
  server/batches.c server/embeddings.c server/rerank.c
  hub/blob.c hub/cache.c hub/fetch.c hub/gguf.c hub/http.c hub/inventory.c hub/listing.c
  hub/modules.c hub/names.c hub/settings.c
  server/access.c server/call.c server/connections.c server/engine.c server/exchange.c
  server/fields.c server/generation.c server/keys.c server/metrics.c server/openai.c
  server/openai_answer.c server/openai_logprobs.c server/openai_settings.c server/routes.c
  server/server.c server/tokenize.c server/workers.c)
target_include_directories(tine PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tine PRIVATE
  tine_settings tine_static PkgConfig::CURL PkgConfig::CRYPTO PkgConfig::EDIT PkgConfig::EVENT)
