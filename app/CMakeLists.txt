# The tine program. It sees the library through tine.h and src/base alone.
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.66)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)

add_executable(tine
  cli/answer.c cli/bench.c cli/cache_commands.c cli/chat.c cli/console.c cli/inspect.c cli/main.c
  cli/model.c cli/options.c cli/report.c cli/run.c cli/timing.c cli/tokenize.c cli/tune.c
  hub/blob.c hub/cache.c hub/fetch.c hub/http.c hub/inventory.c hub/listing.c hub/names.c
  hub/settings.c)
target_include_directories(tine PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tine PRIVATE
  tine_settings tine_static PkgConfig::CURL PkgConfig::CRYPTO PkgConfig::EDIT)
